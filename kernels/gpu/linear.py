"""Projections and experts: prepare the inputs, choose a tile, launch the matmul."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from batchmill.kernels.gpu.experts import sort_pairs
from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.gpu.matmul import matmul_kernel
from batchmill.kernels.gpu.packing import stack_weights
from batchmill.kernels.gpu.rows import norm_on, prepare_rows
from batchmill.kernels.gpu.tiles import Card, Tiles, choose_tile
from batchmill.kernels.interface import Projection
from batchmill.kernels.weights import Encoding, Weight

BAND_TILES = 8  # row tiles that run side by side, and so share weights through the L2 cache
WIDEST_SPAN = 32  # so that a tile has a scale for each thread: Triton 3.6 loads fewer very slowly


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
        self._card = card
        self._dtype = dtype

    def _tiles(self) -> Tiles:
        if self._dtype == torch.float32:
            return self._card.float32
        if self._stack.encoding is Encoding.FLOAT:
            return self._card.dense
        return self._card.fine_groups if self._stack.group_size % 16 else self._card.packed

    def _multiply(
        self, x: Tensor, y: Tensor, experts: Tensor | None = None, add_scale: float | None = None
    ) -> None:
        stack, rows = self._stack, len(y)
        if not rows:
            return
        matrices = len(stack.codes)
        tokens, slots = (rows, 1) if experts is None else experts.shape
        tile = choose_tile(self._card, self._tiles(), stack.outputs, tokens, slots, matrices)
        # Only the device knows how the rows fall among the experts: launch for the worst case.
        row_tiles = (rows + min(matrices, rows) * (tile.rows - 1)) // tile.rows
        band = triton.cdiv(row_tiles, triton.cdiv(row_tiles, BAND_TILES))
        runs = (None, None) if experts is None else sort_pairs(experts.view(-1), matrices)
        launch(
            matmul_kernel,
            (band, triton.cdiv(stack.outputs, tile.outputs), triton.cdiv(row_tiles, band)),
            *(x, y, stack.codes, stack.groups, stack.lookup, stack.gains, self._bias, *runs),
            rows=rows,
            inputs=stack.inputs,
            outputs=stack.outputs,
            width=self._width,
            group_size=stack.group_size,
            codes_stride=stack.codes.stride(0),
            groups_stride=0 if stack.groups is None else stack.groups.stride(0),
            experts=matrices,
            pairs_per_row=rows // len(x),
            scale=1.0 if add_scale is None else float(add_scale),
            accumulate=int(add_scale is not None),
            ENCODING=stack.encoding.value,
            BITS=stack.bits,
            SPAN=math.gcd(stack.group_size, WIDEST_SPAN),
            GATED=self._gated,
            EXPERTS=0 if experts is None else triton.next_power_of_2(matrices),
            RAGGED=stack.inputs % tile.depth != 0,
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
        dtype = torch.float32 if projection.full_precision else dtype
        weights = [projection.weight]
        super().__init__(weights, projection.bias, projection.gated, card, device, dtype)
        self._norm = projection.norm and norm_on(device, projection.norm)
        self._output_dtype = torch.float32 if projection.float32_output else dtype

    def __call__(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), self._width, dtype=self._output_dtype)
        self._multiply(self._prepare(x), y)
        return y

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self._multiply(self._prepare(x), residual, add_scale=scale)

    def _prepare(self, x: Tensor) -> Tensor:
        return prepare_rows(self._card, x, self._dtype, self._norm, self._stack.orders)


class TritonGroupedLinear(_Matrices):
    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        experts = experts.contiguous()
        # What goes into the residual stream may be beyond the range of float16.
        wide = self._dtype == torch.float16 and not self._gated
        y = x.new_empty(experts.numel(), self._width, dtype=torch.float32 if wide else self._dtype)
        orders = self._stack.orders
        choices = None if orders is None else experts.view(-1)
        self._multiply(prepare_rows(self._card, x, self._dtype, None, orders, choices), y, experts)
        return y
