"""Gemma 3: a norm before and after each block, and a sliding window in five layers of six."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.rope import FULL, SLIDING, layer_rope
from batchmill.worker.models.standard import (
    attention,
    decoder,
    head_norms,
    layer_type,
    mlp,
    rms_norm,
    sandwich,
    window,
)

# The published configs leave out even sizes that have these values.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    norm = rms_norm(config, "model.norm", offset=1.0)

    def layer(index: int) -> list[Residual]:
        slides = (index + 1) % config.integer("sliding_window_pattern", 6) != 0
        kind = layer_type(config, index, SLIDING if slides else FULL, (FULL, SLIDING))
        theta = config.number("rope_theta" if kind == FULL else "rope_local_base_freq")
        attend = attention(
            config,
            "self_attn",
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            rope=layer_rope(config, kind, theta),
            window=window(config, index, slides),
            qk_norms=head_norms(config, offset=1.0),
        )
        return sandwich(attend, mlp(config, "mlp"), norm, norm)

    return decoder(
        config, layer, final_norm=norm, embedding_scale=norm.size**0.5, logit_cap=logit_cap(config)
    )


def logit_cap(config: Fields) -> float | None:
    key = "final_logit_softcapping"
    return config.number(key) if key in config else None
