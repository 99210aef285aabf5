"""OLMo 2: norms after the blocks, and one norm over all the queries and one over all the keys."""

from typing import Any

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.standard import attention, decoder, head_sizes, mlp, rms_norm, sandwich

DEFAULTS = {"rms_norm_eps": 1e-5}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    return decoder(config, lambda index: post_norm_layer(config))


def post_norm_layer(config: Fields, **changes: Any) -> list[Residual]:
    heads, kv_heads, head_dim = head_sizes(config)
    query = rms_norm(config, "q_norm", heads * head_dim)
    key = rms_norm(config, "k_norm", kv_heads * head_dim)
    attend = attention(config, "self_attn", qk_norms=(query, key), norms_span_heads=True, **changes)
    return sandwich(attend, mlp(config, "mlp"), None, rms_norm(config, None))
