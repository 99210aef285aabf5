"""Reads a model's folder as far as its settings go, and refuses what cannot be run."""

import pkgutil
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models import families
from batchmill.worker.models.blocks import Attention, Decoder
from batchmill.worker.models.encoders import ENCODERS, Encoder, describe_encoder
from batchmill.worker.models.pooling import GENERATORS, Pooling, is_generator, read_pooling
from batchmill.worker.models.quantization import layout_of

ADAPTER_FILE = "adapter_config.json"
# Where quantizers describe their work when config.json does not, and the method each implies.
QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
    "hf_quant_config.json": "modelopt",
}
FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))

_CLASSES = (*GENERATORS, "Model", "ForSequenceClassification")
_NEVER_APPLIED = (
    "alibi",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "rope_interleaved",
    "sparse_attention_config",
)


@dataclass(frozen=True)
class ModelInfo:
    """All that the engine and the frontend know of a model."""

    family: str
    dtype: str  # the checkpoint's: bfloat16, float16 or float32
    context_length: int
    vocab_size: int  # logits; the tokenizer may know fewer ids
    eos_token_ids: frozenset[int]
    pooling: Pooling | None = field(default=None, kw_only=True)  # None if it only generates
    generates: bool = field(default=True, kw_only=True)

    @property
    def pools(self) -> bool:
        return self.pooling is not None and not self.pooling.answer_tokens


@dataclass(frozen=True)
class ModelConfig(ModelInfo):
    """Also what the loader needs."""

    network: Decoder | Encoder
    quantization: Fields  # empty for a float checkpoint

    @property
    def decoder(self) -> Decoder:
        if isinstance(self.network, Encoder):
            raise ModelError(f"This is an encoder ({self.family}), where a decoder is needed.")
        return self.network


def read_config(folder: Path) -> ModelConfig:
    config = Fields.read(folder / "config.json")
    family, text = _family(folder, config), _text_settings(config)
    network = describe_encoder(family, text) if family in ENCODERS else _decoder(family, text)
    outer = {key: value for key, value in config.values.items() if key in config}
    both = Fields(config.source, {**text.values, **outer})
    dtype = both.text(both.first_of("dtype", "torch_dtype"), "float32")
    dtype = dtype if dtype in ("bfloat16", "float16") else "float32"
    ends, quantization = _eos_token_ids(folder, both), _quantization(folder, both)
    if layout_of(quantization) is None:  # which refuses what cannot be loaded
        quantization = Fields(quantization.source, {})
    length, is_encoder = network.context_length, family in ENCODERS
    return ModelConfig(
        *(family, dtype, length, network.vocab_size, ends, network, quantization),
        pooling=read_pooling(folder, config, length, is_encoder=is_encoder),
        generates=not is_encoder and is_generator(config),
    )


def _family(folder: Path, config: Fields) -> str:
    if (folder / ADAPTER_FILE).exists():
        raise ModelError(
            f"This is a LoRA adapter (it has {ADAPTER_FILE}), where a whole model is needed."
        )
    if not config:
        raise ModelError("The model's config.json is missing or empty.")
    stated = config.text("model_type")
    if stated in ENCODERS:  # with whichever head it was saved, it embeds
        return stated
    if (name := stated.removesuffix("_text")) not in FAMILIES:
        supported = ", ".join([*FAMILIES, *ENCODERS])
        raise ModelError(f"The model family '{stated}' is not supported. These are: {supported}.")
    classes = config.items("architectures", str)
    if classes and not any(each.endswith(_CLASSES) for each in classes):
        raise ModelError(f"{classes[0]} neither generates text, nor embeds or scores it.")
    return name


def _decoder(family: str, config: Fields) -> Decoder:
    decoder: Decoder = import_module(f"{families.__name__}.{family}").describe(config)
    _refuse_unapplied(config, decoder)
    return decoder


def _text_settings(config: Fields) -> Fields:
    """A multimodal wrapper's language model. Either level may tie the embeddings."""
    if "text_config" not in config:
        return config
    text = config.section("text_config")
    is_tied = config.flag("tie_word_embeddings")
    return text.with_values({"tie_word_embeddings": True}) if is_tied else text


def _refuse_unapplied(config: Fields, decoder: Decoder) -> None:
    """These settings change the mathematics, so answers that ignored one would be wrong."""
    attention = [block for block in decoder.blocks if isinstance(block, Attention)]
    rope = config.section(config.first_of("rope_scaling", "rope_parameters"))
    unapplied = [key for key in _NEVER_APPLIED if config.values.get(key)]
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        unapplied.append("use_bidirectional_attention")
    if not config.flag("is_causal", True):
        unapplied.append("is_causal")
    if config.values.get("final_logit_softcapping") and not decoder.logit_cap:
        unapplied.append("final_logit_softcapping")
    if config.values.get("per_layer_config") and not any(b.value_norm for b in attention):
        unapplied.append("per_layer_config")  # Gemma 4 alone reads it
    if rope.values.get("llama_4_scaling_beta") and not any(b.query_growth for b in attention):
        unapplied.append("llama_4_scaling_beta")
    if unapplied:
        raise ModelError(
            f"The setting {unapplied[0]} in {config.source} is not supported, and answers that "
            "ignored it could be wrong."
        )


def _eos_token_ids(folder: Path, config: Fields) -> frozenset[int]:
    generation = Fields.read(folder / "generation_config.json")
    ends = generation.items("eos_token_id", int) or config.items("eos_token_id", int)
    return frozenset(end for end in ends if end >= 0)  # some writers put -1 for none


def _quantization(folder: Path, config: Fields) -> Fields:
    if settings := config.section(config.first_of("quantization_config", "compression_config")):
        return settings
    for name, method in QUANTIZATION_FILES.items():
        if settings := Fields.read(folder / name):
            return settings.with_defaults({"quant_method": settings.values.get("method", method)})
    return settings
