"""Paged attention. Prefill, decode and shared prefixes all run one compiled kernel.

Keys are taken in tiles counted from position 0, and a tile that a row cannot see leaves its running
softmax as it was. So a row's bits are the same whichever rows it is computed with.

A step's rows are cut into *strips*: as many rows as fill a tile with the query heads of one KV
head. In the first pass, a program reads a shared prefix once for a group of a strip's rows, and
saves their running softmax. In the second, a program continues it for one sequence's rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels import interface
from batchmill.kernels.gpu.launch import INFINITY, LOG2_E, add_product, launch
from batchmill.kernels.gpu.rotary import BLOCK_TOKENS, key_offsets, rotate_kernel
from batchmill.kernels.gpu.rows import aligned, norm_on
from batchmill.kernels.gpu.sharing import UNLIMITED, find_groups_kernel
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.interface import AttentionMetadata, AttentionSpec

LOWEST_SCORE = tl.constexpr(-3e38)  # finite, so that a row that has seen nothing yet has no NaN


class TritonAttention:
    def __init__(
        self, spec: AttentionSpec, card: Card, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec = spec
        self._card = card
        self._device = device
        self._dtype = dtype
        self._rotary = spec.rotary.to(device).contiguous()
        self._norms = [n and norm_on(device, n) for n in (spec.query_norm, spec.key_norm)]
        self._dims = max(16, triton.next_power_of_2(spec.head_dim))
        if dtype == torch.float32:
            self._tile = card.float32_attention
        else:
            self._tile = card.attention if self._dims <= 128 else card.wide_attention
        readers = spec.heads // spec.kv_heads
        self._lanes = max(self._tile.queries, triton.next_power_of_2(readers))
        self._strip = self._lanes // readers

    def new_cache(self, blocks: int) -> Tensor:
        shape = (blocks, self._spec.kv_heads, 2, interface.BLOCK_TOKENS, self._spec.head_dim)
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        spec, rows, sequences = self._spec, len(qkv), len(batch.block_tables)
        batch = AttentionMetadata(
            **{name: column.contiguous() for name, column in vars(batch).items()}
        )
        tables = batch.block_tables
        places = (batch.positions, batch.sequence_of_row, tables, rows, tables.shape[1])
        output = cache.new_empty(rows, spec.heads * spec.head_dim)
        queries = self._rotate_and_store(qkv, output, cache, places)
        groups = self._find_groups(places)
        sums = torch.empty_like(output, dtype=torch.float32)
        softmax = sums.new_empty(rows, spec.heads, 2)
        for shared_pass in (1, 0) if sequences > 1 else (0,):
            launch(
                _attend_kernel,
                (sequences + triton.cdiv(rows, self._strip), spec.kv_heads),
                *(queries, cache, output, sums, softmax, *groups, batch.first_rows, *places),
                sequences=sequences,
                window=min(spec.window or UNLIMITED.value, UNLIMITED.value),
                scale=spec.scale * LOG2_E.value,
                shared_pass=shared_pass,
                KV_HEADS=spec.kv_heads,
                READERS=spec.heads // spec.kv_heads,
                HEAD_DIM=spec.head_dim,
                LANES=self._lanes,
                KEYS=self._tile.keys,
                DIMS=self._dims,
                num_warps=self._tile.warps,
                num_stages=self._tile.stages,
            )
        return output

    def _rotate_and_store(
        self, qkv: Tensor, output: Tensor, cache: Tensor, places: tuple[object, ...]
    ) -> Tensor:
        """Fill the cache, zero the output of padding rows, and return the queries."""
        spec, vectors = self._spec, self._card.vectors
        queries = torch.empty_like(output)
        programs = sum(triton.cdiv(len(qkv) * n, vectors) for n in (spec.heads, spec.kv_heads))
        launch(
            rotate_kernel,
            (programs,),
            *(aligned(qkv), queries, output, cache, self._rotary),
            *(norm and norm.weight for norm in self._norms),
            *places,
            *(norm.eps if norm else 0.0 for norm in self._norms),
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            VECTORS=vectors,
            HALF=self._dims // 2,
        )
        return queries

    def _find_groups(self, places: tuple[Tensor, Tensor, Tensor, int, int]) -> list[Tensor]:
        positions = places[0]
        groups = [positions.new_empty(len(positions)) for _ in range(2)]
        launch(
            find_groups_kernel,
            (triton.cdiv(len(positions), self._strip),),
            *groups,
            *places,
            STRIP=self._strip,
            LANES=triton.next_power_of_2(self._strip),
            KEYS=self._tile.keys,
            num_warps=8 if self._strip > 32 else 4,
        )
        return groups


@triton.jit(
    do_not_specialize=["rows", "table_width", "sequences", "window", "shared_pass"],
    do_not_specialize_on_alignment=["first_rows", "positions", "sequence_of_row", "block_tables"],
)
def _attend_kernel(
    queries, cache, output, sums, softmax, shared_tokens, group_ends,
    first_rows, positions, sequence_of_row, block_tables, rows, table_width,
    sequences, window, scale, shared_pass,
    KV_HEADS: tl.constexpr, READERS: tl.constexpr, HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """`sums` and `softmax` carry the running softmax from the shared pass to the other.

    READERS query heads read each KV head.
    """
    first, end = _own_rows(first_rows, sequence_of_row, sequences, LANES // READERS)
    if first >= end:
        return
    if shared_pass != 0:
        end = tl.load(group_ends + first)
    if first >= end:
        return

    kv_head = tl.program_id(1)
    lane = tl.arange(0, LANES)
    row = first + lane // READERS
    real = row < end
    position = tl.load(positions + row, mask=real, other=-1)
    vector = (row.to(tl.int64) * KV_HEADS + kv_head) * READERS + lane % READERS
    dim = tl.arange(0, DIMS)[None, :]
    place = vector[:, None] * HEAD_DIM + dim
    inside = real[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + place, mask=inside, other=0.0)

    shared = tl.load(shared_tokens + first)
    resumed = tl.where(shared_pass != 0, 0, shared)
    lowest = tl.maximum(resumed, tl.min(tl.where(real, position, UNLIMITED), 0) - window + 1)
    stop = tl.where(shared_pass != 0, shared, tl.max(position, 0) + 1)
    saved = row < tl.where(resumed > 0, end, first)
    total = tl.load(sums + place, mask=inside & saved[:, None], other=0.0)
    peak = tl.load(softmax + 2 * vector, mask=saved, other=LOWEST_SCORE)
    mass = tl.load(softmax + 2 * vector + 1, mask=saved, other=0.0)

    block_tables += tl.load(sequence_of_row + first) * table_width
    for start in range(lowest // KEYS * KEYS, stop, KEYS):
        seen = start + tl.arange(0, KEYS)
        written = (seen >= lowest) & (seen < stop)
        block = tl.load(block_tables + seen // BLOCK_TOKENS, mask=written, other=0)
        keys = cache + key_offsets(block, kv_head, seen, KV_HEADS, HEAD_DIM)[:, None] + dim
        readable = written[:, None] & (dim < HEAD_DIM)
        key = tl.load(keys, mask=readable, other=0.0)
        value = tl.load(keys + BLOCK_TOKENS * HEAD_DIM, mask=readable, other=0.0)

        if query.dtype == tl.float32 and DIMS > 128:  # a thread has no room to keep a whole one
            query = tl.load(queries + place, mask=inside, other=0.0, volatile=True)
        scores = add_product(tl.full((LANES, KEYS), 0, tl.float32), query, tl.trans(key)) * scale
        distance = (position[:, None] - seen[None, :]).to(tl.uint32)  # the future is far away
        scores = tl.where(distance < window.to(tl.uint32), scores, -INFINITY)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        odds = tl.exp2(scores - new_peak[:, None])
        mass = mass * decay + tl.sum(odds, 1)
        total = add_product(total * decay[:, None], odds.to(value.dtype), value)
        peak = new_peak

    if shared_pass != 0:
        tl.store(sums + place, total, mask=inside)
        tl.store(softmax + 2 * vector, peak, mask=real)
        tl.store(softmax + 2 * vector + 1, mass, mask=real)
    else:
        tl.store(output + place, total * (1 / mass)[:, None], mask=inside)


@triton.jit
def _own_rows(first_rows, sequence_of_row, sequences, STRIP: tl.constexpr):
    """This program's run of rows, which lies in one sequence and one strip. It may be empty.

    Every such run starts a sequence or a strip, so there is a program for each of those.
    """
    program = tl.program_id(0)
    if program < sequences:
        first = tl.load(first_rows + program)
        end = tl.load(first_rows + program + 1)
    else:
        first = (program - sequences) * STRIP
        sequence = tl.load(sequence_of_row + first)
        taken = tl.load(first_rows + sequence) == first
        end = tl.where(taken, first, tl.load(first_rows + sequence + 1))
    return first, tl.minimum(end, (first // STRIP + 1) * STRIP)
