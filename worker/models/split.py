"""The numbers of devices over which a model can be split."""

from batchmill.worker.errors import ImpossibleSplit
from batchmill.worker.models.blocks import (
    Attention,
    Decoder,
    Experts,
    LinearAttention,
    Mlp,
    ShortConvolution,
)


def check_split(decoder: Decoder, ranks: int) -> None:
    """Refuse a --tensor-parallel that does not divide the heads and the MLPs."""
    heads: dict[tuple[int, int], None] = {}
    widths: dict[int, None] = {}
    for block in decoder.blocks:
        match block:
            case Attention():
                heads[block.num_heads, block.num_kv_heads] = None
            case LinearAttention():
                heads[block.value_heads, block.key_heads] = None
            case ShortConvolution():
                widths[block.hidden_size] = None
            case Mlp():
                widths[block.intermediate_size] = None
            case Experts():
                widths[block.expert.intermediate_size] = None
                if block.shared:
                    widths[block.shared.mlp.intermediate_size] = None

    def divides(count: int) -> bool:
        return all(width % count == 0 for width in widths) and all(
            all_heads % count == 0 and (kv % count == 0 or count % kv == 0)
            for all_heads, kv in heads
        )

    if not divides(ranks):
        sizes = [f"{all_heads} heads, {kv} KV heads" for all_heads, kv in heads]
        sizes += [f"MLP width of {width}" for width in widths]
        most = min([*(all_heads for all_heads, _ in heads), *widths])
        possible = ", ".join(str(count) for count in range(1, most + 1) if divides(count))
        raise ImpossibleSplit(
            f"This model's {' and '.join(sizes)} cannot be split over {ranks} devices. Set "
            f"--tensor-parallel to one of: {possible}."
        )
