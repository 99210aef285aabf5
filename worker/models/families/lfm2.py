"""LFM2: a gated short convolution in most layers, and attention in the rest."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Mixer, Residual, ShortConvolution
from batchmill.worker.models.recurrent import convolution_taps
from batchmill.worker.models.rope import FULL
from batchmill.worker.models.standard import (
    attention,
    decoder,
    head_norms,
    layer_type,
    mlp,
    rms_norm,
)

DEFAULTS = {
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "block_ffn_dim_multiplier": 1.0,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    config = config.with_values(
        {
            "rms_norm_eps": config.number("norm_eps", 1e-5),
            "tie_word_embeddings": config.flag(
                config.first_of("tie_embedding", "tie_word_embeddings")
            ),
            "intermediate_size": _mlp_width(config),
            "hidden_act": "silu",
        }
    )
    feed_forward = mlp(config, "feed_forward", projections=(("w1", "w3", "w2"),))

    def layer(index: int) -> list[Residual]:
        return [
            Residual(rms_norm(config, "operator_norm"), _mixer(config, index)),
            Residual(rms_norm(config, "ffn_norm"), feed_forward),
        ]

    return decoder(config, layer, final_norm=rms_norm(config, "model.embedding_norm"))


def _mixer(config: Fields, layer: int) -> Mixer:
    attends = "full_attn_idxs" not in config or layer in config.items("full_attn_idxs", int)
    if layer_type(config, layer, FULL if attends else "conv", (FULL, "conv")) == FULL:
        norms = head_norms(config, ("q_layernorm", "k_layernorm"))
        return attention(config, "self_attn", qk_norms=norms, output="out_proj")
    taps = convolution_taps(config, "conv_L_cache", 3)
    return ShortConvolution("conv", config.integer("hidden_size"), taps)


def _mlp_width(config: Fields) -> int:
    width = config.integer(config.first_of("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    if "block_ffn_dim_multiplier" not in config:
        return 2 * width // 3
    width = int(min(2 * width // 3 * config.number("block_ffn_dim_multiplier"), 2**31))
    return width + -width % config.integer("block_multiple_of", 256)
