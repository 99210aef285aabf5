"""Granite 3 MoE: experts, and multipliers on the embeddings, attention, residuals and logits."""

from collections.abc import Callable

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import STACKED, Decoder, Experts, Residual
from batchmill.worker.models.standard import attention, decoder, experts, mlp, pre_norm, window


def describe(config: Fields) -> Decoder:
    scale = config.number("attention_multiplier", 1.0)

    def layer(index: int) -> list[Residual]:
        attend = attention(config, "self_attn", scale=scale, window=window(config, index, False))
        return pre_norm(config, attend, mixture(config), config.number("residual_multiplier", 1.0))

    return with_multipliers(config, layer)


def mixture(config: Fields) -> Experts:
    return experts(
        config.with_defaults({"num_experts_per_tok": 2, "norm_topk_prob": True}),
        ("block_sparse_moe", "mlp"),
        mlp(config, "experts"),
        routers=("router.layer", "router", "gate"),
        stacked=(STACKED, ("input_linear", "output_linear")),
    )


def with_multipliers(config: Fields, layer: Callable[[int], list[Residual]]) -> Decoder:
    return decoder(
        config,
        layer,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_divisor=config.number("logits_scaling", 1.0),
    )
