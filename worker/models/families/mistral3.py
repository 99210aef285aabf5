"""The multimodal wrapper of Mistral Small 3 and of Ministral 3."""

from dataclasses import replace

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder
from batchmill.worker.models.families import ministral3, mistral

INSIDE = {"mistral": mistral.describe, "ministral3": ministral3.describe}


def describe(config: Fields) -> Decoder:
    inner = INSIDE[config.choice("model_type", "mistral", INSIDE)](config)
    # The wrapper ties the embeddings by default. A head that the checkpoint holds is still used.
    return replace(inner, tied_embeddings=config.flag("tie_word_embeddings", True))
