"""Large random matrices in each format, for the parts that launch the matmul alone."""

import torch

from batchmill.kernels.ops.linear import Projection
from batchmill.kernels.samples import random_weight
from testkit.kernels import E8P, ROTATED_INT8, dense, fp8, integer, rotated

FORMATS = {
    "dense": dense(torch.bfloat16),
    "int2": integer(2, 16, asymmetric=True),
    "int3": integer(3, 128, asymmetric=True),
    "int4": integer(4, 128, asymmetric=True),
    "int8": integer(8),
    "widened-fp8": fp8(32),
    "e8p": E8P,
    "fp8": fp8(),
    "rotated-int8": ROTATED_INT8,
}
_DISTINCT_ROWS = 251


def random_linear(backend, form, outputs, inputs):
    """A few random rows are repeated on the device, which is quicker than making them all."""
    form = rotated(FORMATS[form], inputs) if FORMATS[form].rotation > 1 else FORMATS[form]
    few = random_weight(form, _DISTINCT_ROWS, inputs, torch.Generator().manual_seed(0))
    few = few.with_tables({name: t.to(backend.device) for name, t in few.row_tables.items()})
    rows = torch.arange(outputs, device=backend.device) % _DISTINCT_ROWS
    return backend.make(Projection(few.take_rows(rows)))


def random_rows(backend, rows, inputs):
    generator = torch.Generator(backend.device).manual_seed(rows)
    x = torch.randn(rows, inputs, generator=generator, device=backend.device)
    return x.to(backend.dtype)


def differs(found, expected):
    """A boolean on the device, so that the host need not wait for it."""
    return (found.view(torch.int16) != expected.view(torch.int16)).any()
