"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Experts, Mlp, Residual, SharedExpert
from batchmill.worker.models.families.qwen2 import DEFAULTS, is_upper
from batchmill.worker.models.standard import attention, decoder, experts, mlp, pre_norm, window


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS | {"qkv_bias": True})

    def layer(index: int) -> list[Residual]:
        is_even_and_lower = index % 2 == 0 and not is_upper(config, index)
        slides = config.flag("use_sliding_window") and is_even_and_lower
        attend = attention(config, "self_attn", window=window(config, index, slides))
        return pre_norm(config, attend, feed_forward(config, index, shared_expert(config)))

    return decoder(config, layer)


def shared_expert(config: Fields) -> SharedExpert:
    shared = mlp(config, "shared_expert", "shared_expert_intermediate_size")
    return SharedExpert(shared, gate="shared_expert_gate")


def feed_forward(config: Fields, layer: int, shared: SharedExpert | None) -> Mlp | Experts:
    is_sparse = (layer + 1) % config.integer("decoder_sparse_step", 1) == 0
    if not is_sparse or layer in config.items("mlp_only_layers", int):
        return mlp(config, "mlp")
    size_key = config.first_of("moe_intermediate_size", "intermediate_size")
    return experts(config, ("mlp",), mlp(config, "experts", size_key), shared=shared)
