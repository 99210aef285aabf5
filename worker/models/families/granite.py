"""Granite 3: Llama with multipliers on the embeddings, attention, residuals and logits."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder
from batchmill.worker.models.standard import attention, decoder, mlp, pre_norm


def describe(config: Fields) -> Decoder:
    layer = pre_norm(
        config,
        attention(config, "self_attn", scale=config.number("attention_multiplier", 1.0)),
        mlp(config, "mlp"),
        scale=config.number("residual_multiplier", 1.0),
    )
    return decoder(
        config,
        lambda index: layer,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_divisor=config.number("logits_scaling", 1.0),
    )
