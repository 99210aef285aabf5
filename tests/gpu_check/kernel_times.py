"""Where a step's time goes: each launch of a few typical steps, timed by itself."""

import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from checkpoints import random_checkpoint
from plan import WEIGHTS, kv_dtype_for

from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.ops.sampler import (
    NO_MASK,
    LogitEdits,
    SamplerSpec,
    SamplingTensors,
    mask_words,
)
from batchmill.worker.layers.block import ForwardBatch
from batchmill.worker.loader.load import load_model
from testkit.forward import caches_for

LAYERS = 4  # their weights and keys outgrow the L2 cache, as a whole model's do
# For each kind of sequence: how many there are, their new tokens, and their cached ones.
STEPS = {
    "decode 32": [(32, 1, 1535)],
    "decode 256, context 384": [(256, 1, 383)],
    "decode 256, context 1,536": [(256, 1, 1535)],
    "decode 1,024, context 192": [(1024, 1, 191)],
    "decode 512 and a prompt of 128": [(512, 1, 191), (1, 128, 0)],
    "prefill 8 x 1,024": [(8, 1024, 0)],
}
TOY_STEPS = {"mixed": [(2, 1, 35), (1, 5, 0)]}
SIZES = ("rows", "outputs", "inputs", "shared_pass")  # these tell one kernel's launches apart
SAMPLINGS = {
    "temperature": (0, 1.0),
    "top-k": (40, 1.0),
    "top-p": (0, 0.9),
    "k and p": (20, 0.9),
}


@torch.inference_mode()
def measure(part):
    backend = part.triton()
    for weights in WEIGHTS[-1:] if part.toy else WEIGHTS:
        folder, quantize = random_checkpoint(part, "llama", weights, 1 if part.toy else LAYERS)
        model = load_model(folder, backend, quantize, kv_dtype=kv_dtype_for(weights))
        for name, kinds in (TOY_STEPS if part.toy else STEPS).items():
            _time_launches(part, {"weights": weights, "step": name}, _step(model, kinds))
    width, rows = model.info.vocab_size, 2 if part.toy else 256
    sampler, logits = (
        backend.make(SamplerSpec(width, width)),
        3 * torch.randn(rows, width, device=part.device),
    )
    column = partial(torch.full, (rows,), device=part.device)
    steps = {
        "greedy": partial(sampler.best, logits),
        "20 log-probabilities": partial(sampler.score, logits, column(0).int(), 20),
    }
    for name, (top_k, top_p) in SAMPLINGS.items():
        settings = [1.0, 0.0, top_k, top_p, torch.inf, 0.5]
        params = SamplingTensors(*map(column, settings))._replace(top_k=column(top_k).int())
        steps[name] = partial(sampler.draw, logits, params)
    steps["top-p, flat"] = partial(sampler.draw, logits / 3, params._replace(top_k=column(0).int()))
    for name, edits in _edits(logits).items():
        steps[name] = partial(sampler.edit, logits.clone(), edits)
    for name, step in steps.items():
        _time_launches(part, {"step": f"{name}, {rows} rows"}, step)


def _edits(logits):
    """Each row has seen 1,024 tokens, or has a mask of its own that bans half of them all."""
    (rows, width), seen = logits.shape, min(1024, logits.shape[1])
    ids = logits.topk(seen).indices.int().flatten()
    masks = torch.randn_like(logits[:, : mask_words(width)]).view(torch.int32)
    row = torch.arange(rows, dtype=torch.int32, device=logits.device)
    zero, none = 0 * row, 0 * row + NO_MASK
    edits = LogitEdits(ids, 0.0 * ids, masks, row * seen, zero, zero, zero + 1.1, none, none)
    return {"penalties": edits._replace(seen=zero + seen), "masks": edits._replace(allowed=row)}


def _step(model, kinds):
    sequences = [(new, cached) for count, new, cached in kinds for _ in range(count)]
    blocks = -(-max(map(sum, sequences)) // BLOCK_TOKENS)
    integers = partial(torch.tensor, dtype=torch.int32, device=model.device)
    first_rows = integers([0, *(new for new, _ in sequences)]).cumsum(0).int()
    positions = integers([cached + offset for new, cached in sequences for offset in range(new)])
    tables = integers(range(len(sequences) * blocks)).view(-1, blocks)
    batch = ForwardBatch(
        positions,
        integers([index for index, (new, _) in enumerate(sequences) for _ in range(new)]),
        first_rows,
        tables,
        window_tables=tables,
        state_slots=integers(range(2 * len(sequences))).view(-1, 2),
        tokens=torch.randint_like(positions, model.info.vocab_size),
        output_rows=first_rows[1:] - 1,
    )
    caches = caches_for(model, tables.numel(), 2 * len(sequences))
    for cache in caches.values():
        if cache.is_floating_point():
            cache.normal_()
        else:
            cache.random_(64)  # any four such bytes are a finite scale
    return lambda: model.logits(model.forward(batch, caches))


def _time_launches(part, labels, step):
    """Launches of one kernel at one size are replayed together, so each reads its own layer."""
    alike = defaultdict(list)

    def keep(kernel, grid, *arguments, **options):
        sizes = {name: value for name, value in options.items() if name in SIZES or name.isupper()}
        again = partial(launch, kernel, grid, *arguments, **options)
        alike[kernel.fn.__name__, grid, tuple(sizes.items())].append(again)
        again()

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("batchmill.kernels.gpu.") and vars(module).get("launch") is launch:
                patches.enter_context(patch.object(module, "launch", keep))
        step()
    for (kernel, grid, sizes), launches in alike.items():
        seconds = part.seconds_of(lambda launches=launches: [again() for again in launches])
        found = {"kernel": kernel, "grid": grid, "sizes": dict(sizes), "launches": len(launches)}
        part.add(kernels=labels | found | {"microseconds_each": 1e6 * seconds / len(launches)})
