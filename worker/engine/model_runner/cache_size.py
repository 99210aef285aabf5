"""How much memory is left for the KV cache."""

import torch

from batchmill.kernels import host
from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.kv_cache.tensors import KvCache, block_bytes
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.engine.sampling.sampler import slab_rows
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.layers.model import Model

MB = 1 << 20
_CPU_CACHE_TOKENS = 65536  # a larger batch would be no faster on a CPU
_PEAK_MARGIN = 1.25  # for the graphs' own memory, and for gaps between allocations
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
    return max(0, free - int(peak * _PEAK_MARGIN) - _GPU_RESERVE)


def profile_run(model: Model, step_tokens: int) -> None:
    """Run the step that needs most memory: every row an output, and a slab of logits edited."""
    runner = ModelRunner(model, KvCache(model, blocks=1))
    hidden = runner(runner.dummy_tokens(step_tokens), HostBatch.dummy(step_tokens))
    model.logits(hidden[: slab_rows(model.info.vocab_size, model.device)]).clone()


def cache_blocks(model: Model, machine: MachineOptions, room: int) -> int:
    block_size = block_bytes(model)
    if machine.kv_cache_mb is not None:
        size = machine.kv_cache_mb * MB
    elif model.device.type == "cpu":
        useful_blocks = max(_CPU_CACHE_TOKENS, model.info.context_length) // BLOCK_TOKENS + 1
        size = min(room // 2, useful_blocks * block_size)
    else:
        size = room
    if not block_size <= size <= room:
        raise ModelUnavailable(
            f"A KV cache of {size // MB} MB will not do: one block takes "
            f"{block_size / MB:.1f} MB, and {room // MB} MB are free beside the weights. "
            "Change --kv-cache-mb, or use a larger worker."
        )
    return size // block_size
