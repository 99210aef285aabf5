"""How much memory is left for the cache, and how it is divided among the kinds of state."""

import math

import torch

from batchmill.kernels import host
from batchmill.worker.engine.kv_cache.sizes import (
    SLOTS_A_SEQUENCE,
    CacheSizes,
    blocks_for,
    window_span,
)
from batchmill.worker.engine.kv_cache.tensors import KvCache, unit_bytes
from batchmill.worker.engine.model_runner.cuda_graphs import MOST_TOKENS
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.engine.sampling.sampler import slab_rows
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.layers.block import StateKind
from batchmill.worker.layers.model import Model

MB = 1 << 20
_CPU_CACHE_TOKENS = 65536  # a larger batch would be no faster on a CPU
_CPU_STATE_BYTES = 3 << 30  # nor would more slots than fill this, or than those of so many
_CPU_STATE_SEQUENCES = 64
_CPU_SEQUENCE_TOKENS = 256  # for each sequence, where --max-sequences asks for a larger batch
_TYPICAL_TOKENS = 1024
_LARGEST_SHARE = 0.75  # for slots and windows; full attention keeps the rest, for long requests
_LEAST_SLOTS = math.ceil(SLOTS_A_SEQUENCE)
_TREE_BLOCKS = 4096  # if no layer has full attention, its blocks only bound the prefix tree
_PEAK_MARGIN = 1.25  # for gaps between allocations
_GPU_RESERVE = 512 * MB  # for kernels that load later, and for the driver


def room_for_cache(model: Model, machine: MachineOptions, step_tokens: int) -> int:
    """The bytes that are free beside this rank's weights, and on a GPU its largest step."""
    device = model.device
    if device.type == "cpu":
        return host.free_memory() // machine.tensor_parallel
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    profile_run(model, step_tokens)
    torch.cuda.synchronize(device)
    # What the step has left behind, such as the ranks' buffer, is no longer free in any case.
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    for_graphs = 0 if machine.graphs is False else min(1, MOST_TOKENS / step_tokens)  # kept apart
    return max(0, free - int(peak * (_PEAK_MARGIN + for_graphs)) - _GPU_RESERVE)


def profile_run(model: Model, step_tokens: int) -> None:
    """Run the step that needs most memory: every row an output, and a slab of logits edited."""
    runner = ModelRunner(model, KvCache(model, CacheSizes(1, 1, 1)))
    hidden = runner(runner.dummy_tokens(step_tokens), HostBatch.dummy(step_tokens))
    if model.pooler:
        model.pooler(hidden)
    if model.lm_head:
        logits = model.logits(hidden[: slab_rows(model.info.vocab_size, model.device)])
        logits.new_empty(logits.numel() * 3 // 2)  # an edited copy, and top-p's short lists


def cache_sizes(
    model: Model, machine: MachineOptions, room: int, sequences: int, step_tokens: int
) -> CacheSizes:
    """Slots and windows get what a full batch of `sequences` can use, if there is room."""
    units = block, window_block, slot = [unit_bytes(model, kind) for kind in StateKind]
    window = max((state.window for state in model.states), default=0)
    context_blocks = blocks_for(model.info.context_length)
    slots = math.ceil(sequences * SLOTS_A_SEQUENCE) if slot else 0
    window_blocks = sequences * (window_span(window) + 2) + blocks_for(step_tokens) if window else 0
    size, fits = room, False
    if machine.kv_cache_mb is not None:
        size = machine.kv_cache_mb * MB
    elif model.device.type == "cpu":
        useful = blocks_for(max(_CPU_CACHE_TOKENS, sequences * _CPU_SEQUENCE_TOKENS))
        window_blocks = min(window_blocks, max(useful, window_span(window)))
        fewest = math.ceil((machine.max_sequences or _CPU_STATE_SEQUENCES) * SLOTS_A_SEQUENCE)
        slots = min(slots, max(fewest, _CPU_STATE_BYTES // max(slot, 1)))
        size = (max(useful, context_blocks) + 1) * block + window_blocks * window_block
        size += slots * slot
        size, fits = min(size, room // 2), size <= room // 2

    if not (least := block + window_block + _LEAST_SLOTS * slot) <= size <= room:
        raise ModelUnavailable(
            f"A KV cache of {size // MB} MB will not do: the least for one sequence is "
            f"{least / MB:.1f} MB, and {room // MB} MB are free beside the weights. "
            "Change --kv-cache-mb, or use a larger worker."
        )
    if not fits:
        most_window_blocks, most_slots = _shares(size, units, window)
        window_blocks, slots = min(window_blocks, most_window_blocks), min(slots, most_slots)
    left = size - window_blocks * window_block - slots * slot
    blocks = left // block if block else context_blocks + max(_TREE_BLOCKS, 8 * window_blocks)
    return CacheSizes(blocks, window_blocks, slots, window)


def _shares(size: int, units: list[int], window: int) -> tuple[int, int]:
    """The window blocks and slots with which all the pools fill at once, at a typical length."""
    block, window_block, slot = units
    blocks = blocks_for(_TYPICAL_TOKENS)
    window_blocks = min(blocks, window_span(window))
    others = window_blocks * window_block + SLOTS_A_SEQUENCE * slot
    spare = size - block - window_block - _LEAST_SLOTS * slot
    sequences = spare / max(blocks * block + others, others / _LARGEST_SHARE if block else 1)
    return 1 + int(sequences * window_blocks), _LEAST_SLOTS + int(sequences * SLOTS_A_SEQUENCE)
