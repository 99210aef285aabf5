"""BERT and the families that share its layers. They embed or score a text, and generate none."""

from dataclasses import dataclass

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields

ENCODERS = ("bert", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class Encoder:
    layers: list[str]  # their names, in order
    hidden_size: int
    heads: int
    intermediate_size: int
    eps: float
    vocab_size: int
    positions: int
    token_types: int
    padding_id: int | None  # RoBERTa's positions follow it, and do not count that token
    head: tuple[str, str]  # a classifier's layers: the one before its tanh, and the one after

    @property
    def context_length(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)


def describe_encoder(family: str, config: Fields) -> Encoder:
    """The defaults are transformers'."""
    config.choice("hidden_act", "gelu", ("gelu",))
    config.choice("position_embedding_type", "absolute", ("absolute",))
    for key in ("is_decoder", "add_cross_attention"):
        if config.flag(key):
            raise config.invalid(key, "false")
    if "AutoModel" in config.section("auto_map"):
        raise ModelError("This model runs code of its own (auto_map), which is never loaded.")
    is_bert = family == "bert"
    encoder = Encoder(
        [f"encoder.layer.{index}" for index in range(config.integer("num_hidden_layers", 12))],
        config.integer("hidden_size", 768),
        config.integer("num_attention_heads", 12),
        config.integer("intermediate_size", 3072),
        config.number("layer_norm_eps", 1e-12),
        config.integer("vocab_size"),
        config.integer("max_position_embeddings", 512),
        config.integer("type_vocab_size", 2),
        None if is_bert else config.integer("pad_token_id", 1, least=0),
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj"),
    )
    if encoder.hidden_size % encoder.heads:
        raise config.invalid("num_attention_heads", "a divisor of hidden_size")
    if encoder.context_length < 1:
        raise config.invalid("pad_token_id", "well below max_position_embeddings")
    return encoder
