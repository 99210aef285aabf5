"""Paged attention. Prefill, decode and shared prefixes all run one compiled kernel.

It is batch invariant: key tiles are counted from position 0, and a tile that a row cannot see
leaves the row's online softmax unchanged.

A step's rows are cut into row tiles, each row with the query heads of one GQA group. The first
pass reads a shared prefix once for all the rows of a tile that share it, and saves their online
softmax. The second pass continues that softmax over each sequence's own keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels import hadamard
from batchmill.kernels.gpu.kv_cache import (
    BLOCK_TOKENS,
    INT8_MAX,
    page_of,
    page_size,
    scales_of,
    widened,
)
from batchmill.kernels.gpu.launch import INFINITY, LOG2_E, add_product, launch
from batchmill.kernels.gpu.rope import rope_and_cache_kernel
from batchmill.kernels.gpu.rows import aligned, floats_on, norm_on
from batchmill.kernels.gpu.shared_prefix import TASK_FIELDS, UNLIMITED, plan
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec

LOWEST_SCORE = tl.constexpr(-3e38)  # finite, so that a row that has seen nothing yet has no NaN


class TritonAttention:
    def __init__(
        self, spec: AttentionSpec, card: Card, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec = spec
        self._card = card
        self._device = device
        self._dtype = dtype
        self._rotary = floats_on(device, spec.rotary)
        self._sinks = floats_on(device, spec.sinks)
        norms = spec.query_norm, spec.key_norm, spec.value_norm
        self._norms = [norm and norm_on(device, norm) for norm in norms]
        self._stored = torch.int8 if spec.int8_cache else dtype
        self._hadamard = spec.hadamard_width
        self._factors = floats_on(device, hadamard.factors(self._hadamard))
        # A tensor core takes at least so many dimensions at a time.
        self._dims = max(32 if spec.int8_cache else 16, triton.next_power_of_2(spec.head_dim))
        if dtype == torch.float32:
            self._tile = card.float32_attention
        elif self._dims <= 128:
            self._tile = card.attention
        else:
            self._tile = card.wide_attention if self._dims <= 256 else card.widest_attention
        gqa_group = spec.heads // spec.kv_heads
        self._queries = max(self._tile.queries, triton.next_power_of_2(gqa_group))
        self._plan_sizes = self._queries // gqa_group, self._tile.keys

    def new_cache(self, blocks: int) -> Tensor:
        shape = (blocks, self._spec.kv_heads, page_size(self._spec))
        return torch.empty(shape, dtype=self._stored, device=self._device)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        spec, rows = self._spec, len(qkv)
        output = qkv.new_empty(rows, spec.heads * spec.head_dim, dtype=self._dtype)
        queries = self._rope_and_cache(qkv, output, cache, batch)
        if self._plan_sizes not in batch.plans:
            batch.plans[self._plan_sizes] = plan(batch, *self._plan_sizes)
        shared_tasks, own_tasks = batch.plans[self._plan_sizes]
        saved_acc = torch.empty_like(output, dtype=torch.float32)
        saved_stats = saved_acc.new_empty(rows, spec.heads, 2)
        for tasks in (shared_tasks, own_tasks) if len(shared_tasks) else (own_tasks,):
            launch(
                _attention_kernel,
                (len(tasks), spec.kv_heads),
                *(*queries, cache, output, saved_acc, saved_stats, self._sinks, tasks),
                *(batch.positions.contiguous(), batch.block_tables.contiguous()),
                table_width=batch.block_tables.shape[1],
                window=min(spec.window or UNLIMITED.value, UNLIMITED.value),
                scale=spec.scale * LOG2_E.value,
                shared_pass=int(tasks is shared_tasks),
                KV_HEADS=spec.kv_heads,
                GQA_GROUP=spec.heads // spec.kv_heads,
                HEAD_DIM=spec.head_dim,
                PAGE=page_size(spec),
                QUERIES=self._queries,
                KEYS=self._tile.keys,
                DIMS=self._dims,
                num_warps=self._tile.warps,
                num_stages=self._tile.stages,
            )
        return output

    def _rope_and_cache(
        self, qkv: Tensor, output: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> tuple[Tensor, Tensor | None]:
        """Fill the cache, zero the output of padding rows, and return the queries and scales."""
        spec, rows = self._spec, len(qkv)
        vectors = max(1, self._card.vectors * 256 // max(self._dims, 256))  # as registers allow
        kv_heads = 0 if spec.reads_only else spec.kv_heads
        queries, scales = torch.empty_like(output, dtype=self._stored), None
        if spec.int8_cache:
            scales = output.new_empty(rows, spec.heads, dtype=torch.float32)
        columns = batch.positions, batch.sequence_of_row, batch.block_tables
        launch(
            rope_and_cache_kernel,
            (sum(triton.cdiv(rows * n, vectors) for n in (spec.heads, kv_heads)),),
            *(aligned(qkv), queries, scales, output, cache, self._rotary, self._factors),
            *(norm and norm.weight for norm in self._norms),
            *(*(column.contiguous() for column in columns), rows, batch.block_tables.shape[1]),
            *(norm.eps if norm else 0.0 for norm in self._norms),
            heads=spec.heads,
            kv_heads=kv_heads,
            HEAD_DIM=spec.head_dim,
            VECTORS=vectors,
            HALF=self._dims // 2,
            PAIRS=0 if self._rotary is None else self._rotary.shape[1] // 2,
            DISTANCE=spec.pair_distance,
            PAGE=page_size(spec),
            HADAMARD=self._hadamard,
        )
        return queries, scales


@triton.jit(
    do_not_specialize=["table_width", "window", "shared_pass"],
    do_not_specialize_on_alignment=["positions", "block_tables"],
)
def _attention_kernel(
    queries, query_scales, cache, output, saved_acc, saved_stats, sinks, tasks,
    positions, block_tables, table_width, window, scale, shared_pass,
    KV_HEADS: tl.constexpr, GQA_GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """`saved_acc` and `saved_stats` carry the online softmax from the shared pass to the second.

    GQA_GROUP is the number of query heads for each KV head. `query_scales` is None but in int8.
    """
    task, kv_head = tasks + tl.program_id(0) * TASK_FIELDS, tl.program_id(1)
    first, end, sequence = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    earliest, latest, shared = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    if first >= end:
        return

    index = tl.arange(0, QUERIES)
    valid = index < (end - first) * GQA_GROUP
    position = tl.load(positions + first + index // GQA_GROUP, mask=valid, other=-1)
    # Only the tile's start takes 64 bits, which leaves registers for the widest heads.
    base = (first.to(tl.int64) * KV_HEADS + kv_head) * GQA_GROUP
    queries += base * HEAD_DIM
    output += base * HEAD_DIM
    saved_acc += base * HEAD_DIM
    saved_stats += 2 * base
    vector = index // GQA_GROUP * (KV_HEADS * GQA_GROUP) + index % GQA_GROUP
    dim = tl.arange(0, DIMS)[None, :]
    offsets = vector[:, None] * HEAD_DIM + dim
    inside = valid[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + offsets, mask=inside, other=0)
    factor = tl.full((QUERIES,), scale, tl.float32)
    if query_scales is not None:
        factor *= tl.load(query_scales + base + vector, valid, 1.0) / (INT8_MAX * INT8_MAX)

    resumed = tl.where(shared_pass != 0, 0, shared)
    lowest = tl.maximum(resumed, earliest - window + 1)
    stop = tl.where(shared_pass != 0, shared, latest + 1)
    saved = index < tl.where(resumed > 0, (end - first) * GQA_GROUP, 0)
    acc = tl.load(saved_acc + offsets, inside & saved[:, None], 0.0)
    row_max = tl.load(saved_stats + 2 * vector, mask=saved, other=LOWEST_SCORE)
    exp_sum = tl.load(saved_stats + 2 * vector + 1, mask=saved, other=0.0)
    if sinks is not None:  # a sink is the first score, so it counts once in either pass
        sink = tl.load(sinks + kv_head * GQA_GROUP + index % GQA_GROUP) * LOG2_E
        row_max, exp_sum = tl.where(saved, row_max, sink), tl.where(saved, exp_sum, 1.0)

    table = block_tables + sequence * table_width
    for start in range(lowest // KEYS * KEYS, stop, KEYS):
        pages, slot = _pages(cache, table, start, stop, kv_head, KV_HEADS, PAGE, KEYS)
        key_position = start + tl.arange(0, KEYS)
        keys = (pages + slot * HEAD_DIM)[:, None] + dim
        values = keys + BLOCK_TOKENS * HEAD_DIM
        key = tl.load(keys, mask=dim < HEAD_DIM, other=0)
        if query.dtype == tl.float32 and DIMS > 128:  # reload it: it does not fit in registers
            query = tl.load(queries + offsets, inside, 0.0, volatile=True)
        # What is not written may be NaN, and a value's would pass through a weight of 0.
        written = (key_position - lowest).to(tl.uint32) < (stop - lowest).to(tl.uint32)
        if query_scales is None:
            value = tl.load(values, mask=written[:, None] & (dim < HEAD_DIM), other=0.0)
            scores = add_product(tl.full((QUERIES, KEYS), 0, tl.float32), query, tl.trans(key))
        else:
            value = tl.load(values, mask=dim < HEAD_DIM, other=0)
            scales = scales_of(pages, slot, HEAD_DIM)[:, None] + tl.arange(0, 2)[None, :]
            key_scale, value_scale = tl.load(scales, written[:, None], 0.0).split()
            scores = tl.dot(query, tl.trans(key), out_dtype=tl.int32) * key_scale[None, :]

        if (start + KEYS > earliest + 1) | (start <= latest - window):  # some row misses a key
            # Unsigned, the distance to a later key is huge, so the window is also causal.
            distance = (position[:, None] - key_position[None, :]).to(tl.uint32)
            scores = tl.where(distance < window.to(tl.uint32), scores, -INFINITY)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        rescale = tl.exp2(row_max - new_max)
        probs = tl.exp2(tl.fma(scores, factor[:, None], -new_max[:, None]))
        exp_sum = exp_sum * rescale + tl.sum(probs, 1)
        if query_scales is not None:
            probs, value = probs * value_scale[None, :], widened(value, output.dtype.element_ty)
        acc = add_product(acc * rescale[:, None], probs.to(value.dtype), value)
        row_max = new_max

    if shared_pass != 0:
        tl.store(saved_acc + offsets, acc, mask=inside)
        tl.store(saved_stats + 2 * vector, row_max, mask=valid)
        tl.store(saved_stats + 2 * vector + 1, exp_sum, mask=valid)
    else:
        if query_scales is not None:
            exp_sum *= INT8_MAX
        tl.store(output + offsets, acc * (1 / exp_sum)[:, None], mask=inside)


@triton.jit
def _pages(
    cache, table, start, stop, kv_head,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The page of each key of a tile, and its slot there. Past `stop`, any page will do."""
    tl.static_assert(KEYS <= 2 * BLOCK_TOKENS)
    index, entry = tl.arange(0, KEYS), table + start // BLOCK_TOKENS
    block = tl.load(entry).broadcast_to(KEYS)
    if KEYS > BLOCK_TOKENS:
        following = tl.load(entry + 1, mask=start + BLOCK_TOKENS < stop, other=0)
        block = tl.where(index < BLOCK_TOKENS, block, following)
    if KEYS < BLOCK_TOKENS:
        index += start % BLOCK_TOKENS
    return page_of(cache, block, kv_head, KV_HEADS, PAGE), index % BLOCK_TOKENS
