"""RoPE's settings, in the older form of config.json or that of transformers 5."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields

MAX_CONTEXT = 1 << 24  # positions are exact in float32 up to here
ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float
    trained_length: int  # the context before scaling
    details: Fields = field(hash=False)
    fraction: float = 1.0  # of a head's dimensions, that turn
    divisors: tuple[float, ...] = ()  # of each pair's frequency, in longrope

    def pairs(self, head_dim: int) -> int:
        return int(head_dim * self.fraction) // 2

    def rotary_dim(self, head_dim: int) -> int:
        """The first dimensions of a head, whose halves are paired."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.fraction)


def read_rope(config: Fields, may_be_partial: bool = False) -> Rope:
    rope = config.section(config.first_of("rope_scaling", "rope_parameters"))
    outer = config.section("rope_parameters").with_defaults(config.values)
    if FULL in rope or SLIDING in rope:
        raise ModelError(f"{rope.source} differs by layer type, which this family does not allow.")
    kind = rope.text(rope.first_of("rope_type", "type"), "default")
    if kind not in ROPE_KINDS:
        raise ModelError(
            f"RoPE scaling of type '{kind}' is not supported. These are: {', '.join(ROPE_KINDS)}."
        )
    stated = rope.with_defaults(outer.values)
    fraction = stated.number("partial_rotary_factor", 1.0)
    if fraction > 1 or (fraction < 1 and not may_be_partial and kind != "proportional"):
        raise stated.invalid("partial_rotary_factor", "at most 1" if may_be_partial else "1")
    length = config.integer("max_position_embeddings", 2048)
    trained = rope.integer("original_max_position_embeddings", length)
    implied_factor = dict.fromkeys(("yarn", "longrope"), length / trained)
    implied_factor |= dict.fromkeys(("default", "proportional"), 1.0)
    theta = rope.number("rope_theta", outer.number("rope_theta", 10000.0))
    if kind == "yarn" and theta <= 1:  # it takes logarithms to this base
        raise ModelError(f"rope_theta in config.json should be above 1 for YaRN, not {theta:g}.")
    # transformers picks longrope's table by the batch's longest sequence, which would make an
    # answer depend on its batch. Like vLLM, we pick it once, by the context length.
    divisors = rope.numbers("long_factor" if length > trained else "short_factor")
    factor = rope.number("factor", implied_factor.get(kind))
    return Rope(kind, theta, factor, trained, rope, fraction, tuple(divisors))


def layer_rope(config: Fields, layer_type: str, theta: float) -> Rope:
    """For a family with settings for each type of layer. `rope_scaling` is for full attention."""
    by_type = config.section("rope_parameters")
    if by_type and FULL not in by_type and SLIDING not in by_type:
        raise config.invalid("rope_parameters", "an object for each layer type")
    scaling = config.section("rope_scaling").values if layer_type == FULL else {}
    own = {**by_type.section(layer_type).values, **scaling}
    return read_rope(
        config.with_values({"rope_scaling": None, "rope_parameters": own, "rope_theta": theta})
    )


def check_fits(rope: Rope, head_dim: int) -> None:
    if rope.rotary_dim(head_dim) % 2 or not rope.pairs(head_dim):
        raise ModelError(
            f"partial_rotary_factor {rope.fraction:g} leaves no whole number of pairs in heads of "
            f"{head_dim}."
        )
    if rope.kind == "longrope":
        if len(rope.divisors) != rope.pairs(head_dim) or 0 in rope.divisors:
            raise ModelError(
                f"longrope needs a long_factor and a short_factor of {rope.pairs(head_dim)} "
                "positive numbers each."
            )
        if rope.trained_length < 2:
            raise rope.details.invalid("original_max_position_embeddings", "at least 2")


def context_length(config: Fields, ropes: Iterable[Rope]) -> int:
    # Linear and YaRN scaling are often switched on with the stated length left as it was.
    # Dynamic scaling starts only past that length, where it would turn the keys already cached.
    scaled = (r.trained_length * r.factor if r.kind in ("linear", "yarn") else 0 for r in ropes)
    reach = int(min(min(scaled, default=0), MAX_CONTEXT + 1))
    length = max(config.integer("max_position_embeddings", 2048), reach)
    if length > MAX_CONTEXT:
        raise config.invalid("max_position_embeddings", f"at most {MAX_CONTEXT}, once scaled")
    return length
