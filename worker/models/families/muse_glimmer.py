"""Muse Glimmer: gated attention with windows, and no RoPE in its full layers."""

from dataclasses import replace

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.rope import read_rope
from batchmill.worker.models.standard import (
    attention,
    decoder,
    layer_count,
    mlp,
    rms_norm,
    sandwich,
    window,
)

DEFAULTS = {
    "max_position_embeddings": 131072,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    count, thetas = layer_count(config), config.numbers("layer_rope_theta")
    if thetas and len(thetas) < count:
        raise config.invalid("layer_rope_theta", "a number for each layer")
    before = rms_norm(config, None, offset=1.0)
    after = replace(before, eps=config.number("post_norm_eps", 1e-8))
    head_norm = rms_norm(config, None, config.integer("head_dim"))
    query_norm = replace(head_norm, factor=config.number("qk_scale_factor", 3.87))

    def layer(index: int) -> list[Residual]:
        slides = (count - 1 - index) % 4 != 0
        has_rope = thetas[index] if thetas else slides
        attend = attention(
            config,
            "self_attn",
            rope=read_rope(config) if has_rope else None,
            window=window(config, index, slides),
            qk_norms=(query_norm, head_norm),
            gate="gate_proj",
        )
        return sandwich(attend, mlp(config, "mlp"), before, after)

    return decoder(
        config,
        layer,
        embedding_norm=rms_norm(config, None),
        logit_divisor=1 / config.number("output_multiplier", 26**-0.5),
        logit_cap=config.number("final_logit_softcapping", 20.0),
    )
