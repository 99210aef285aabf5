"""Paged attention. Prefill, decode and shared prefixes all run one compiled kernel.

It is batch invariant: key tiles are counted from position 0, and a tile that a row cannot see
leaves the row's online softmax unchanged.

A step's rows are cut into row tiles, each row with the query heads of one GQA group. The first
pass reads a shared prefix once for all the rows of a tile that share it, and saves their online
softmax. The second pass continues that softmax over each sequence's own keys.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels import interface
from batchmill.kernels.gpu.launch import INFINITY, LOG2_E, add_product, launch
from batchmill.kernels.gpu.rope import BLOCK_TOKENS, key_offsets, rope_and_cache_kernel
from batchmill.kernels.gpu.rows import aligned, floats_on, norm_on
from batchmill.kernels.gpu.shared_prefix import UNLIMITED, shared_prefix_kernel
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
        self._dims = max(16, triton.next_power_of_2(spec.head_dim))
        if dtype == torch.float32:
            self._tile = card.float32_attention
        elif self._dims <= 128:
            self._tile = card.attention
        else:
            self._tile = card.wide_attention if self._dims <= 256 else card.widest_attention
        gqa_group = spec.heads // spec.kv_heads
        self._queries = max(self._tile.queries, triton.next_power_of_2(gqa_group))
        self._tile_rows = self._queries // gqa_group

    def new_cache(self, blocks: int) -> Tensor:
        shape = (blocks, self._spec.kv_heads, 2, interface.BLOCK_TOKENS, self._spec.head_dim)
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        spec, rows, sequences = self._spec, len(qkv), len(batch.block_tables)
        batch = replace(
            batch, **{name: column.contiguous() for name, column in vars(batch).items()}
        )
        tables = batch.block_tables
        metadata = (batch.positions, batch.sequence_of_row, tables, rows, tables.shape[1])
        output = cache.new_empty(rows, spec.heads * spec.head_dim)
        queries = self._rope_and_cache(qkv, output, cache, metadata)
        groups = self._find_prefixes(metadata)
        saved_acc = torch.empty_like(output, dtype=torch.float32)
        saved_stats = saved_acc.new_empty(rows, spec.heads, 2)
        for shared_pass in (1, 0) if sequences > 1 else (0,):
            launch(
                _attention_kernel,
                (sequences + triton.cdiv(rows, self._tile_rows), spec.kv_heads),
                *(queries, cache, output, saved_acc, saved_stats, self._sinks, *groups),
                *(batch.first_rows, *metadata),
                sequences=sequences,
                window=min(spec.window or UNLIMITED.value, UNLIMITED.value),
                scale=spec.scale * LOG2_E.value,
                shared_pass=shared_pass,
                KV_HEADS=spec.kv_heads,
                GQA_GROUP=spec.heads // spec.kv_heads,
                HEAD_DIM=spec.head_dim,
                QUERIES=self._queries,
                KEYS=self._tile.keys,
                DIMS=self._dims,
                num_warps=self._tile.warps,
                num_stages=self._tile.stages,
            )
        return output

    def _rope_and_cache(
        self, qkv: Tensor, output: Tensor, cache: Tensor, metadata: tuple[object, ...]
    ) -> Tensor:
        """Fill the cache, zero the output of padding rows, and return the queries."""
        spec = self._spec
        vectors = max(1, self._card.vectors * 256 // max(self._dims, 256))  # as registers allow
        kv_heads = 0 if spec.reads_only else spec.kv_heads
        queries = torch.empty_like(output)
        programs = sum(triton.cdiv(len(qkv) * n, vectors) for n in (spec.heads, kv_heads))
        launch(
            rope_and_cache_kernel,
            (programs,),
            *(aligned(qkv), queries, output, cache, self._rotary),
            *(norm and norm.weight for norm in self._norms),
            *metadata,
            *(norm.eps if norm else 0.0 for norm in self._norms),
            heads=spec.heads,
            kv_heads=kv_heads,
            HEAD_DIM=spec.head_dim,
            VECTORS=vectors,
            HALF=self._dims // 2,
            PAIRS=0 if self._rotary is None else self._rotary.shape[1] // 2,
            DISTANCE=spec.pair_distance,
        )
        return queries

    def _find_prefixes(self, metadata: tuple[Tensor, Tensor, Tensor, int, int]) -> list[Tensor]:
        positions = metadata[0]
        groups = [positions.new_empty(len(positions)) for _ in range(2)]
        launch(
            shared_prefix_kernel,
            (triton.cdiv(len(positions), self._tile_rows),),
            *groups,
            *metadata,
            TILE_ROWS=self._tile_rows,
            LANES=triton.next_power_of_2(self._tile_rows),
            KEYS=self._tile.keys,
            num_warps=8 if self._tile_rows > 32 else 4,
        )
        return groups


@triton.jit(
    do_not_specialize=["rows", "table_width", "sequences", "window", "shared_pass"],
    do_not_specialize_on_alignment=["first_rows", "positions", "sequence_of_row", "block_tables"],
)
def _attention_kernel(
    queries, cache, output, saved_acc, saved_stats, sinks, shared_tokens, group_ends,
    first_rows, positions, sequence_of_row, block_tables, rows, table_width,
    sequences, window, scale, shared_pass,
    KV_HEADS: tl.constexpr, GQA_GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """`saved_acc` and `saved_stats` carry the online softmax from the shared pass to the second.

    GQA_GROUP is the number of query heads for each KV head.
    """
    first, end = _program_rows(first_rows, sequence_of_row, sequences, QUERIES // GQA_GROUP)
    if first >= end:
        return
    if shared_pass != 0:
        end = tl.load(group_ends + first)
    if first >= end:
        return

    kv_head = tl.program_id(1)
    index = tl.arange(0, QUERIES)
    row = first + index // GQA_GROUP
    valid = row < end
    position = tl.load(positions + row, mask=valid, other=-1)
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
    query = tl.load(queries + offsets, mask=inside, other=0.0)

    shared = tl.load(shared_tokens + first)
    resumed = tl.where(shared_pass != 0, 0, shared)
    lowest = tl.maximum(resumed, tl.min(tl.where(valid, position, UNLIMITED), 0) - window + 1)
    stop = tl.where(shared_pass != 0, shared, tl.max(position, 0) + 1)
    saved = row < tl.where(resumed > 0, end, first)
    acc = tl.load(saved_acc + offsets, mask=inside & saved[:, None], other=0.0)
    row_max = tl.load(saved_stats + 2 * vector, mask=saved, other=LOWEST_SCORE)
    exp_sum = tl.load(saved_stats + 2 * vector + 1, mask=saved, other=0.0)
    if sinks is not None:  # a sink is the first score, so it counts once in either pass
        sink = tl.load(sinks + kv_head * GQA_GROUP + index % GQA_GROUP) * LOG2_E
        row_max, exp_sum = tl.where(saved, row_max, sink), tl.where(saved, exp_sum, 1.0)

    block_tables += tl.load(sequence_of_row + first) * table_width
    for start in range(lowest // KEYS * KEYS, stop, KEYS):
        key_position = start + tl.arange(0, KEYS)
        written = (key_position >= lowest) & (key_position < stop)
        block = tl.load(block_tables + key_position // BLOCK_TOKENS, mask=written, other=0)
        keys = cache + key_offsets(block, kv_head, key_position, KV_HEADS, HEAD_DIM)[:, None] + dim
        readable = written[:, None] & (dim < HEAD_DIM)
        key = tl.load(keys, mask=readable, other=0.0)
        value = tl.load(keys + BLOCK_TOKENS * HEAD_DIM, mask=readable, other=0.0)

        if query.dtype == tl.float32 and DIMS > 128:  # reload it: it does not fit in registers
            query = tl.load(queries + offsets, mask=inside, other=0.0, volatile=True)
        scores = add_product(tl.full((QUERIES, KEYS), 0, tl.float32), query, tl.trans(key)) * scale
        # Unsigned, the distance to a later key is huge, so the window is also the causal mask.
        distance = (position[:, None] - key_position[None, :]).to(tl.uint32)
        scores = tl.where(distance < window.to(tl.uint32), scores, -INFINITY)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)
        probs = tl.exp2(scores - new_max[:, None])
        exp_sum = exp_sum * rescale + tl.sum(probs, 1)
        acc = add_product(acc * rescale[:, None], probs.to(value.dtype), value)
        row_max = new_max

    if shared_pass != 0:
        tl.store(saved_acc + offsets, acc, mask=inside)
        tl.store(saved_stats + 2 * vector, row_max, mask=valid)
        tl.store(saved_stats + 2 * vector + 1, exp_sum, mask=valid)
    else:
        tl.store(output + offsets, acc * (1 / exp_sum)[:, None], mask=inside)


@triton.jit
def _program_rows(first_rows, sequence_of_row, sequences, TILE_ROWS: tl.constexpr):
    """This program's range of rows, which lies in one sequence and one row tile, or is empty.

    Every such range starts a sequence or a row tile, so each of those has a program.
    """
    program = tl.program_id(0)
    if program < sequences:
        first = tl.load(first_rows + program)
        end = tl.load(first_rows + program + 1)
    else:
        first = (program - sequences) * TILE_ROWS
        sequence = tl.load(sequence_of_row + first)
        taken = tl.load(first_rows + sequence) == first
        end = tl.where(taken, first, tl.load(first_rows + sequence + 1))
    return first, tl.minimum(end, (first // TILE_ROWS + 1) * TILE_ROWS)
