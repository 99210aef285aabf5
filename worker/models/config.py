"""What a model's configuration says, in the older form or that of transformers 5. No torch."""

from dataclasses import dataclass
from pathlib import Path

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models.families import FAMILIES, Family

ADAPTER_FILE = "adapter_config.json"
# Where quantizers describe their work when config.json does not, and the method each implies.
QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 24  # positions are exact in float32 up to here
ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float
    trained_length: int  # the context before scaling
    details: Fields


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    renormalize: bool
    shared_width: int | None
    layers: frozenset[int]  # the others have a dense MLP


@dataclass(frozen=True)
class ModelConfig:
    family: str
    dtype: str  # the checkpoint's: bfloat16, float16 or float32
    context_length: int
    vocab_size: int  # logits; the tokenizer may know fewer ids
    eos_token_ids: frozenset[int]
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer
    head_norms: bool
    qkv_bias: bool
    tied_head: bool
    experts: Experts | None
    attention_scale: float
    embedding_scale: float
    branch_scale: float
    logit_divisor: float
    quantization: Fields  # empty for a float checkpoint


def read_config(folder: Path) -> ModelConfig:
    config = Fields.read(folder / "config.json")
    family = _family(folder, config)
    config = config.with_defaults(family.defaults)
    layers = config.integer("num_hidden_layers")
    width = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_dim = config.integer("head_dim", width // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if layers > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")
    if head_dim % 2:
        raise config.invalid("head_dim", "even")
    rope = _rope(config)
    dtype = config.text(config.first_of("dtype", "torch_dtype"), "float32")

    def multiplier(key: str, otherwise: float = 1.0) -> float:
        return config.number(key, 1.0) if family.multipliers else otherwise

    return ModelConfig(
        family=config.text("model_type"),
        dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
        context_length=_context_length(config, rope),
        vocab_size=config.integer("vocab_size"),
        eos_token_ids=_eos_token_ids(folder, config),
        layers=layers,
        width=width,
        mlp_width=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        windows=_windows(config, family, layers),
        head_norms=family.head_norms,
        qkv_bias=config.flag("qkv_bias") or config.flag("attention_bias"),
        tied_head=config.flag("tie_word_embeddings"),
        experts=_experts(config, family, layers) if family.experts else None,
        attention_scale=multiplier("attention_multiplier", head_dim**-0.5),
        embedding_scale=multiplier("embedding_multiplier"),
        branch_scale=multiplier("residual_multiplier"),
        logit_divisor=multiplier("logits_scaling"),
        quantization=_quantization(folder, config),
    )


def _family(folder: Path, config: Fields) -> Family:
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
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.invalid("hidden_act", "silu")
    return FAMILIES[name]


def _rope(config: Fields) -> Rope:
    rope = config.section(config.first_of("rope_scaling", "rope_parameters"))
    outer = config.section("rope_parameters").with_defaults(config.values)
    kind = rope.text(rope.first_of("rope_type", "type"), "default")
    if kind not in ROPE_KINDS:
        raise ModelError(
            f"RoPE scaling of type '{kind}' is not supported. These are: {', '.join(ROPE_KINDS)}."
        )
    if outer.number("partial_rotary_factor", 1.0) != 1:
        raise outer.invalid("partial_rotary_factor", "1")
    length = config.integer("max_position_embeddings", 2048)
    trained = rope.integer("original_max_position_embeddings", length)
    implied_factor = {"default": 1.0, "yarn": length / trained}.get(kind)
    theta = rope.number("rope_theta", outer.number("rope_theta", 10000.0))
    if kind == "yarn" and theta <= 1:  # it takes logarithms to this base
        raise ModelError(f"rope_theta in config.json should be above 1 for YaRN, not {theta:g}.")
    return Rope(
        kind=kind,
        theta=theta,
        factor=rope.number("factor", implied_factor),
        trained_length=trained,
        details=rope,
    )


def _context_length(config: Fields, rope: Rope) -> int:
    length = config.integer("max_position_embeddings", 2048)
    # Linear and YaRN scaling are often switched on with the stated length left as it was.
    # Dynamic scaling starts only past that length, where it would turn the keys already cached.
    if rope.kind in ("linear", "yarn"):
        length = max(length, int(min(rope.trained_length * rope.factor, MAX_CONTEXT + 1)))
    if length > MAX_CONTEXT:
        raise config.invalid("max_position_embeddings", f"at most {MAX_CONTEXT}, once scaled")
    return length


def _windows(config: Fields, family: Family, layers: int) -> tuple[int | None, ...]:
    window = config.integer("sliding_window", 0, least=0) or None
    kinds = config.items("layer_types", str)
    if not kinds:
        return tuple(window if family.slides(config, layer) else None for layer in range(layers))
    if len(kinds) < layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise config.invalid("layer_types", "full_attention or sliding_attention for each layer")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds[:layers])


def _experts(config: Fields, family: Family, layers: int) -> Experts:
    count = config.integer(config.first_of("num_experts", "num_local_experts"))
    per_token = config.integer("num_experts_per_tok")
    if per_token > count:
        raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
    step = config.integer("decoder_sparse_step", 1)
    shared = config.integer("shared_expert_intermediate_size") if family.shared_expert else None
    return Experts(
        count=count,
        per_token=per_token,
        width=config.integer(config.first_of("moe_intermediate_size", "intermediate_size")),
        renormalize=config.flag("norm_topk_prob"),
        shared_width=shared,
        layers=frozenset(range(step - 1, layers, step)) - set(config.items("mlp_only_layers", int)),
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
