"""Qwen3.5 and 3.6 MoE: the layers of Qwen3.5, with the experts of Qwen2-MoE."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder
from batchmill.worker.models.families.qwen2_moe import shared_expert
from batchmill.worker.models.families.qwen3_5 import delta_rule, hybrid
from batchmill.worker.models.standard import experts, mlp


def describe(config: Fields) -> Decoder:
    expert = mlp(config, "experts", "moe_intermediate_size")
    mixture = experts(config, ("mlp",), expert, renormalize=True, shared=shared_expert(config))
    return hybrid(config, delta_rule(config), lambda index: mixture)
