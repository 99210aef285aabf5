"""Reads a model's folder as far as its settings go, and refuses what cannot be run."""

import pkgutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from batchmill.worker.errors import ImpossibleSplit, ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models import families
from batchmill.worker.models.blocks import Attention, Decoder, Experts, Mlp

ADAPTER_FILE = "adapter_config.json"
# Where quantizers describe their work when config.json does not, and the method each implies.
QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))


@dataclass(frozen=True)
class ModelInfo:
    """All that the engine and the frontend know of a model."""

    family: str
    dtype: str  # the checkpoint's: bfloat16, float16 or float32
    context_length: int
    vocab_size: int  # logits; the tokenizer may know fewer ids
    eos_token_ids: frozenset[int]


@dataclass(frozen=True)
class ModelConfig(ModelInfo):
    """Also what the loader needs."""

    decoder: Decoder
    quantization: Fields  # empty for a float checkpoint


def read_config(folder: Path) -> ModelConfig:
    config = Fields.read(folder / "config.json")
    family = _family(folder, config)
    decoder: Decoder = import_module(f"{families.__name__}.{family}").describe(config)
    dtype = config.text(config.first_of("dtype", "torch_dtype"), "float32")
    dtype = dtype if dtype in ("bfloat16", "float16") else "float32"
    ends, quantization = _eos_token_ids(folder, config), _quantization(folder, config)
    return ModelConfig(
        family, dtype, decoder.context_length, decoder.vocab_size, ends, decoder, quantization
    )


def check_split(config: ModelConfig, ranks: int) -> None:
    """Refuse a --tensor-parallel that does not divide the heads and the MLPs."""
    blocks = config.decoder.blocks
    heads = {(b.num_heads, b.num_kv_heads) for b in blocks if isinstance(b, Attention)}
    mixtures = [block for block in blocks if isinstance(block, Experts)]
    mlps = [mixture.expert for mixture in mixtures]
    mlps += [mixture.shared.mlp for mixture in mixtures if mixture.shared]
    mlps += [block for block in blocks if isinstance(block, Mlp)]
    widths = dict.fromkeys(mlp.intermediate_size for mlp in mlps)
    fewest, fewest_kv = min(heads)
    possible = [
        count
        for count in range(1, fewest + 1)
        if all(width % count == 0 for width in widths)
        and all(q % count == 0 and (kv % count == 0 or count % kv == 0) for q, kv in heads)
    ]
    if ranks not in possible:
        raise ImpossibleSplit(
            f"This model's {fewest} heads, {fewest_kv} KV heads and MLP width of "
            f"{' and '.join(map(str, widths))} cannot be split over {ranks} devices. "
            f"Set --tensor-parallel to one of: {', '.join(map(str, possible))}."
        )


def _family(folder: Path, config: Fields) -> str:
    if (folder / ADAPTER_FILE).exists():
        raise ModelError(
            f"This is a LoRA adapter (it has {ADAPTER_FILE}), and adapters are not supported. "
            "Merge it into its base model, and use the merged model."
        )
    if not config:
        raise ModelError("The model's config.json is missing or empty.")
    name = config.text("model_type")
    if name not in FAMILIES:
        raise ModelError(
            f"The model family '{name}' is not supported. These are: {', '.join(FAMILIES)}."
        )
    classes = config.items("architectures", str)
    if classes and not any(name.endswith("ForCausalLM") for name in classes):
        raise ModelError(f"{classes[0]} does not generate text. Use a causal language model.")
    return name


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
