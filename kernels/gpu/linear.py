"""Projections and experts: prepare the inputs, choose a tile, launch the matmul."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from batchmill.kernels.fp8 import fits_fp8
from batchmill.kernels.gpu import matmul
from batchmill.kernels.gpu.eight_bit import fits_int8
from batchmill.kernels.gpu.experts import sort_pairs
from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.gpu.packing import pack_weights
from batchmill.kernels.gpu.prepare import Rows, prepare_rows
from batchmill.kernels.gpu.rows import activation_arguments, aligned, norm_on
from batchmill.kernels.gpu.tiles import Card, choose_tile
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.weights import Encoding, Weight

BAND_TILES = 8  # row tiles that run side by side, and so share weights through the L2 cache
MAX_SCALE_WIDTH = 32  # Triton 3.6 is very slow to load fewer scales than a tile has threads
ALIGNED_OUTPUTS = 16  # an unaligned row is stored value by value, which spills registers
WARP = 32  # a warp searches this many experts as quickly as one


def product_of(weight: Weight, card: Card, dtype: torch.dtype) -> tuple[str, torch.dtype]:
    """The name of the card's table of tiles for a weight, and the type that it is multiplied in."""
    if dtype == torch.float32:
        return "float32", dtype
    if fits_int8(weight):
        return "int8", torch.int8
    if card.fp8 and fits_fp8(weight.format):
        return "fp8", torch.float8_e4m3fn
    return "dense" if weight.encoding is Encoding.FLOAT else "packed", dtype


class _Matrices:
    """One matrix or a stack of experts, whose products are stored in `dtype`."""

    def __init__(
        self,
        weights: Sequence[Weight],
        biases: Tensor | None,
        spec: Projection | GroupedProjection,
        card: Card,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.table, row_dtype = product_of(weights[0], card, dtype)
        self._weights = pack_weights(weights, device, row_dtype)
        biases = torch.zeros(len(weights), self._weights.outputs) if biases is None else biases
        self._bias = aligned(biases.to(device, torch.float32))
        self._gated = spec.gated
        self._activation = activation_arguments(spec.activation)
        self._width = self._weights.outputs // (2 if spec.gated else 1)
        self._stride = self._width + -self._width % ALIGNED_OUTPUTS
        self._no_pairs = (torch.empty(1, dtype=torch.int32, device=device),) * 2
        self.card = card  # the tuner replaces it, to time other tiles on the same weights
        self._dtype = dtype

    def _product(self, x: Rows, float32_output: bool, experts: Tensor | None = None) -> Tensor:
        usual = matmul.GATED if self._gated else matmul.CAST
        epilogue = matmul.FLOAT32 if float32_output else usual
        rows = len(x.values) if experts is None else experts.numel()
        dtype = torch.float32 if float32_output else self._dtype
        y = x.values.new_empty(rows, self._stride, dtype=dtype)
        self._multiply(x, y, epilogue.value, experts)
        return y if self._stride == self._width else y[:, : self._width].contiguous()

    def _multiply(
        self, x: Rows, y: Tensor, epilogue: int, experts: Tensor | None = None, scale: float = 1.0
    ) -> None:
        packed, rows = self._weights, len(y)
        if not rows:
            return
        matrices = len(packed.codes)
        tokens, slots = (rows, 1) if experts is None else experts.shape
        table = getattr(self.card, self.table)
        tile = choose_tile(self.card, table, packed.outputs, tokens, slots, matrices)
        # Only the device knows how the rows fall among the experts: launch for the worst case.
        row_tiles = (rows + min(matrices, rows) * (tile.rows - 1)) // tile.rows
        band = triton.cdiv(row_tiles, triton.cdiv(row_tiles, BAND_TILES))
        pairs = self._no_pairs if experts is None else sort_pairs(experts.view(-1), matrices)
        launch(
            matmul.matmul_kernel,
            (band, triton.cdiv(packed.outputs, tile.outputs), triton.cdiv(row_tiles, band)),
            *(*x, y.view(self._dtype), packed.codes, packed.group_scales, packed.codebook),
            *(packed.row_scales, self._bias, *pairs),
            rows=rows,
            inputs=packed.inputs,
            outputs=packed.outputs,
            width=self._width,
            y_stride=self._stride,
            group_size=packed.group_size,
            codes_stride=packed.codes.stride(0),
            scales_stride=0 if packed.group_scales is None else packed.group_scales.stride(0),
            experts=0 if experts is None else matrices,
            pairs_per_row=rows // len(x.values),
            scale=float(scale),
            epilogue=epilogue,
            **self._activation,
            ENCODING=packed.encoding.value,
            BITS=packed.bits,
            SCALE_WIDTH=math.gcd(packed.group_size, MAX_SCALE_WIDTH),
            EXPERTS=max(WARP, triton.next_power_of_2(matrices)),
            RAGGED=packed.inputs % tile.depth != 0,
            WAITS=self.card.waits and self.table == "packed",
            OPAQUE=self.card.splits_bytes and self.table in ("int8", "fp8"),
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


class TritonLinear(_Matrices):
    def __init__(
        self, projection: Projection, card: Card, device: torch.device, dtype: torch.dtype
    ) -> None:
        if projection.full_precision or (projection.gated and projection.float32_output):
            dtype = torch.float32  # a gated product has the type of its inputs
        super().__init__([projection.weight], projection.bias, projection, card, device, dtype)
        self._norm = projection.norm and norm_on(device, projection.norm)
        self._float32_output = projection.float32_output and not projection.gated

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(self._prepare(x), self._float32_output)

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        if self._stride == self._width:
            self._multiply(self._prepare(x), residual, matmul.ACCUMULATE.value, scale=scale)
        else:
            residual += self._product(self._prepare(x), float32_output=True) * scale

    def _prepare(self, x: Tensor) -> Rows:
        return prepare_rows(self.card, x, self._weights, self._norm)


class TritonGroupedLinear(_Matrices):
    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        experts = experts.contiguous()
        # What goes into the residual stream may be beyond the range of float16.
        float32_output = self._dtype == torch.float16 and not self._gated
        rows = prepare_rows(self.card, x, self._weights, None, experts)
        return self._product(rows, float32_output, experts)
