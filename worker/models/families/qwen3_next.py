"""Qwen3-Next: Qwen3.5 MoE, with the delta rule's projections fused key head by key head."""

from dataclasses import replace

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, fused
from batchmill.worker.models.families.qwen2_moe import feed_forward, shared_expert
from batchmill.worker.models.families.qwen3_5 import delta_rule, hybrid


def describe(config: Fields) -> Decoder:
    config = config.with_defaults({"norm_topk_prob": True})
    linear = delta_rule(config)
    readers = linear.value_heads // linear.key_heads
    q, k, v, gate = fused("in_proj_qkvz", *[linear.key_dim] * 2, *[readers * linear.value_dim] * 2)
    beta, step = fused("in_proj_ba", readers, readers)
    linear = replace(linear, projections=(q, k, v), gate=gate, step=step, beta=beta)
    return hybrid(config, linear, lambda index: feed_forward(config, index, shared_expert(config)))
