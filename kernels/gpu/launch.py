"""What every Triton kernel here has in common: how it is launched, and how it multiplies."""

import warnings
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    # Left free, the compiler might fuse a multiply and an add in one variant and not in another.
    options["enable_fp_fusion"] = False
    if INTERPRETED:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, on NaN
            kernel[grid](*arguments, **options)
    else:
        kernel[grid](*arguments, **options)


@triton.jit
def add_product(acc, a, b):
    """acc + a @ b in float32, and never in TF32."""
    if INTERPRETED:
        # NumPy's order of summation depends on a row's index. float64 hides the difference.
        acc += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc
