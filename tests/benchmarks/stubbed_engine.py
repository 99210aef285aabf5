"""An engine process whose device costs nothing: the forward pass and the sampler's kernels return
random results at once. All the Python around them is the product's."""

import gc
import random

import torch

from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.ops.sampler import LogprobsTensors, SamplerSpec
from batchmill.worker.engine import process
from batchmill.worker.engine.sampling import sampler
from batchmill.worker.layers.model import Model

_POOL = 1 << 21  # each result is a stretch of so many random values
_SPECIAL_TOKENS = 17  # SmolLM2's first ids


class RandomSampler:
    """Every token is as likely as any other, which is the worst case for a cache."""

    def __init__(self, spec):
        self._ids = torch.randint(_SPECIAL_TOKENS, spec.tokens, (_POOL,), dtype=torch.int32)
        self._logprobs = torch.rand(_POOL).clamp(min=1e-6).log() * 4

    def edit(self, logits, edits):
        """The edits have been gathered, which is all that the host does."""

    def best(self, logits):
        return _some(self._ids, len(logits))

    def draw(self, logits, params):
        return self.best(logits), _some(self._logprobs, len(logits)).neg()

    def score(self, logits, targets, top):
        rows = len(logits)
        tops = (_some(pool, rows * top).view(rows, top) for pool in (self._ids, self._logprobs))
        return LogprobsTensors(_some(self._logprobs, rows), *tops)


def _some(pool, count):
    start = random.randrange(len(pool) - count)
    return pool[start : start + count]


def main():
    torch.manual_seed(0)
    random.seed(0)
    make = CheckedBackend.make
    CheckedBackend.make = lambda self, spec: (
        RandomSampler(spec) if isinstance(spec, SamplerSpec) else make(self, spec)
    )
    slab = sampler._SLAB_LOGITS["cpu"] = sampler._SLAB_LOGITS["cuda"]
    logits = torch.empty(slab)
    Model.forward = lambda self, batch, caches: torch.empty(len(batch.output_rows), 1)
    Model.logits = lambda self, hidden: logits[: len(hidden) * self.info.vocab_size].view(
        len(hidden), self.info.vocab_size
    )
    gc.freeze()
    process.main()


if __name__ == "__main__":
    main()
