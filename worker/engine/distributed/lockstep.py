"""A rank's model runner, which keeps in step with the others' even when it runs out of memory.

A rank that cannot finish still takes part in the step's remaining gathers, with zeros. Then the
hosts tell each other, without waiting for a device, and all give the step up together.
"""

from torch import Tensor

from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.distributed.group import Group
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.layers.model import Model


class StepAbandoned(MemoryError):
    """A rank ran out of memory. All of them know it, and are ready for a smaller step."""


class LockstepRunner(ModelRunner):
    """All the ranks make and call this together. Only the first one's tokens count."""

    def __init__(self, model: Model, cache: KvCache, group: Group) -> None:
        super().__init__(model, cache)
        self._group = group
        # Each gather is of all the rows or of the output rows. A step with 2 and 1 tells which.
        dummy = HostBatch.dummy(2)
        self._run(self.dummy_tokens(2), dummy._replace(output_rows=dummy.output_rows[:1]))
        self._row_bytes = [(size // rows, rows == 1) for rows, size in group.history]

    def __call__(self, tokens: Tensor, batch: HostBatch) -> Tensor:
        if self.replays(batch):  # a graph has its memory already
            return self._run(tokens, batch)
        hidden = None
        try:
            hidden = self._run(tokens, batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            for size, only_outputs in self._row_bytes[len(self._group.history) :]:
                if rows := len(batch.output_rows if only_outputs else tokens):
                    self._group.gather_zeros(rows * size)
        if not self._group.minimum(int(hidden is not None)) or hidden is None:
            raise StepAbandoned
        return hidden

    def _run(self, tokens: Tensor, batch: HostBatch) -> Tensor:
        self._group.history.clear()
        tokens = self._group.gather(tokens)[0]  # some may be known to the first device alone
        return super().__call__(tokens, batch)
