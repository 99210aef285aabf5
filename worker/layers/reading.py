"""Finds a block's matrix in a checkpoint, where it may be some rows of a fused one."""

import torch
from torch import Tensor

from batchmill.kernels.ops.rows import Norm
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.reader import Checkpoint, dotted
from batchmill.worker.errors import unsupported
from batchmill.worker.models.blocks import Fused, Source


def module_of(prefix: str, source: Source) -> str:
    return dotted(prefix, source.name if isinstance(source, Fused) else source)


def read_rows(
    checkpoint: Checkpoint,
    prefix: str,
    source: Source,
    shape: tuple[int, int],
    rows: range | Tensor,
    after: Norm | None = None,
    as_stored: bool = False,
) -> Matrix:
    """`shape` and `rows` are the matrix's own. `as_stored` keeps it from --quantize."""
    name = module_of(prefix, source)
    if isinstance(source, Fused):
        if checkpoint.has_tensor(f"{name}.Qidxs"):
            raise unsupported(f"QuIP# on a fused matrix ({name})")
        shape = shape[0] // source.sizes[source.index] * sum(source.sizes), shape[1]
        rows = _stored_rows(source, rows)
    if as_stored:
        return checkpoint.stored(name, shape, rows)
    return checkpoint.matrix(name, shape, rows, after=after)


def _stored_rows(source: Fused, rows: range | Tensor) -> range | Tensor:
    size, before = source.sizes[source.index], sum(source.sizes[: source.index])
    others = sum(source.sizes) - size
    if isinstance(rows, range):
        if rows.start // size == rows[-1] // size:
            shift = before + rows.start // size * others
            return range(rows.start + shift, rows.stop + shift)
        rows = torch.arange(rows.start, rows.stop)
    return rows + before + rows // size * others
