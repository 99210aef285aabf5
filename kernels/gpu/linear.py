"""Projections and experts: prepare the inputs, choose a tile, launch the matmul."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from batchmill.kernels.gpu import matmul
from batchmill.kernels.gpu.experts import sort_pairs
from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.gpu.packing import stack_weights
from batchmill.kernels.gpu.rows import norm_on, prepare_rows
from batchmill.kernels.gpu.tiles import Card, TileTable, choose_tile
from batchmill.kernels.interface import Projection
from batchmill.kernels.weights import Encoding, Weight

BAND_TILES = 8  # row tiles that run side by side, and so share weights through the L2 cache
WIDEST_SPAN = 32  # so that a tile has a scale for each thread: Triton 3.6 loads fewer very slowly
ALIGNED_OUTPUTS = 16  # other rows would be stored a value at a time, which spills registers
WARP = 32  # threads; they search this many experts as quickly as one


class _Matrices:
    """One matrix or a stack of experts, multiplied in `dtype`."""

    def __init__(
        self,
        weights: Sequence[Weight],
        bias: Tensor | None,
        gated: bool,
        card: Card,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._stack = stack_weights(weights, device, dtype)
        bias = torch.zeros(self._stack.outputs) if bias is None else bias
        self._bias = bias.to(device, torch.float32).contiguous()
        self._gated = gated
        self._width = self._stack.outputs // (2 if gated else 1)
        self._stride = self._width + -self._width % ALIGNED_OUTPUTS
        self._no_runs = (torch.empty(1, dtype=torch.int32, device=device),) * 2
        self.card = card  # the tuner sets others, to time tiles on the same packed weights
        self._dtype = dtype
        self._is_packed = self._stack.encoding is not Encoding.FLOAT and dtype != torch.float32

    def _tiles(self) -> TileTable:
        if self._dtype == torch.float32:
            return self.card.float32
        return self.card.packed if self._is_packed else self.card.dense

    def _product(self, x: Tensor, wide: bool, experts: Tensor | None = None) -> Tensor:
        """In float32 if `wide`."""
        ending = matmul.WIDE if wide else matmul.GATED if self._gated else matmul.ROUNDED
        rows = len(x) if experts is None else experts.numel()
        y = x.new_empty(rows, self._stride, dtype=torch.float32 if wide else self._dtype)
        self._multiply(x, y, ending.value, experts)
        return y if self._stride == self._width else y[:, : self._width].contiguous()

    def _multiply(
        self, x: Tensor, y: Tensor, ending: int, experts: Tensor | None = None, scale: float = 1.0
    ) -> None:
        stack, rows = self._stack, len(y)
        if not rows:
            return
        matrices = len(stack.codes)
        tokens, slots = (rows, 1) if experts is None else experts.shape
        tile = choose_tile(self.card, self._tiles(), stack.outputs, tokens, slots, matrices)
        # Only the device knows how the rows fall among the experts: launch for the worst case.
        row_tiles = (rows + min(matrices, rows) * (tile.rows - 1)) // tile.rows
        band = triton.cdiv(row_tiles, triton.cdiv(row_tiles, BAND_TILES))
        runs = self._no_runs if experts is None else sort_pairs(experts.view(-1), matrices)
        launch(
            matmul.matmul_kernel,
            (band, triton.cdiv(stack.outputs, tile.outputs), triton.cdiv(row_tiles, band)),
            *(x, y.view(x.dtype), stack.codes, stack.groups, stack.lookup, stack.gains),
            *(self._bias, *runs),
            rows=rows,
            inputs=stack.inputs,
            outputs=stack.outputs,
            width=self._width,
            y_stride=self._stride,
            group_size=stack.group_size,
            codes_stride=stack.codes.stride(0),
            groups_stride=0 if stack.groups is None else stack.groups.stride(0),
            experts=0 if experts is None else matrices,
            pairs_per_row=rows // len(x),
            scale=float(scale),
            ending=ending,
            ENCODING=stack.encoding.value,
            BITS=stack.bits,
            SPAN=math.gcd(stack.group_size, WIDEST_SPAN),
            EXPERTS=max(WARP, triton.next_power_of_2(matrices)),
            RAGGED=stack.inputs % tile.depth != 0,
            WAITS=self.card.waits and self._is_packed,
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
        weights = [projection.weight]
        super().__init__(weights, projection.bias, projection.gated, card, device, dtype)
        self._norm = projection.norm and norm_on(device, projection.norm)
        self._wide = projection.float32_output and not projection.gated

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(self._prepare(x), self._wide)

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        if self._stride == self._width:
            self._multiply(self._prepare(x), residual, matmul.ADDED.value, scale=scale)
        else:
            residual += self._product(self._prepare(x), wide=True) * scale

    def _prepare(self, x: Tensor) -> Tensor:
        return prepare_rows(self.card, x, self._dtype, self._norm, self._stack.orders)


class TritonGroupedLinear(_Matrices):
    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        experts = experts.contiguous()
        # What goes into the residual stream may be beyond the range of float16.
        wide = self._dtype == torch.float16 and not self._gated
        orders = self._stack.orders
        choices = None if orders is None else experts.view(-1)
        x = prepare_rows(self.card, x, self._dtype, None, orders, choices)
        return self._product(x, wide, experts)
