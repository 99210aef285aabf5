"""SmolLM3: Llama with no RoPE in every fourth layer."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.rope import read_rope
from batchmill.worker.models.standard import attention, decoder, mlp, pre_norm, window

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)

    def layer(index: int) -> list[Residual]:
        rope = read_rope(config) if _has_rope(config, index) else None
        size = window(config, index, slides=config.flag("use_sliding_window") and not rope)
        attend = attention(config, "self_attn", rope=rope, window=size)
        return pre_norm(config, attend, mlp(config, "mlp"))

    return decoder(config, layer)


def _has_rope(config: Fields, layer: int) -> bool:
    if "no_rope_layers" not in config:
        return (layer + 1) % config.integer("no_rope_layer_interval", 4) != 0
    flags = config.items("no_rope_layers", int)  # despite its name, 1 means that a layer has RoPE
    if layer >= len(flags):
        raise config.invalid("no_rope_layers", "1 or 0 for each layer")
    return bool(flags[layer])
