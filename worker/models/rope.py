"""RoPE's settings, in the older form of config.json or that of transformers 5."""

from dataclasses import dataclass, field

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields

MAX_CONTEXT = 1 << 24  # positions are exact in float32 up to here
ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float
    trained_length: int  # the context before scaling
    details: Fields = field(hash=False)


def read_rope(config: Fields) -> Rope:
    rope = config.section(config.first_of("rope_scaling", "rope_parameters"))
    outer = config.section("rope_parameters").with_defaults(config.values)
    kind = rope.text(rope.first_of("rope_type", "type"), "default")
    if kind not in ROPE_KINDS:
        raise ModelError(
            f"RoPE scaling of type '{kind}' is not supported. These are: {', '.join(ROPE_KINDS)}."
        )
    if outer.number("partial_rotary_factor", 1.0) != 1:
        raise outer.invalid("partial_rotary_factor", "1")
    length = config.integer("max_position_embeddings", 2048)
    trained = rope.integer("original_max_position_embeddings", length)
    implied_factor = {"default": 1.0, "yarn": length / trained}.get(kind)
    theta = rope.number("rope_theta", outer.number("rope_theta", 10000.0))
    if kind == "yarn" and theta <= 1:  # it takes logarithms to this base
        raise ModelError(f"rope_theta in config.json should be above 1 for YaRN, not {theta:g}.")
    return Rope(kind, theta, rope.number("factor", implied_factor), trained, details=rope)


def context_length(config: Fields) -> int:
    rope = read_rope(config)
    length = config.integer("max_position_embeddings", 2048)
    # Linear and YaRN scaling are often switched on with the stated length left as it was.
    # Dynamic scaling starts only past that length, where it would turn the keys already cached.
    if rope.kind in ("linear", "yarn"):
        length = max(length, int(min(rope.trained_length * rope.factor, MAX_CONTEXT + 1)))
    if length > MAX_CONTEXT:
        raise config.invalid("max_position_embeddings", f"at most {MAX_CONTEXT}, once scaled")
    return length
