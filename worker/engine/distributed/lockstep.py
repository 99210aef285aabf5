"""A rank's forward pass, which keeps in step with the others' even when it runs out of memory.

A rank that cannot finish still takes part in the step's remaining gathers, with zeros. Then the
hosts compare notes, without waiting for a device, and all give the step up together.
"""

from torch import Tensor

from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.distributed.group import Group
from batchmill.worker.engine.model_runner.forward_batch import ForwardBatch
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.models.model import Model


class StepAbandoned(MemoryError):
    """A rank ran out of memory. All of them know it, and are ready for a smaller step."""


class Lockstep(ModelRunner):
    """All the ranks make and call this together. Only the first one's tokens count."""

    def __init__(self, model: Model, blocks: int, group: Group) -> None:
        super().__init__(model, blocks)
        self._group = group
        # Each gather is of all the rows or of the wanted ones. A step that has both tells which.
        self._run(self.blank_tokens(2), ForwardBatch.rehearsal(2)._replace(wanted_rows=[0]))
        self._row_bytes = [(size // rows, rows == 1) for rows, size in group.history]

    def __call__(self, tokens: Tensor, layout: ForwardBatch) -> Tensor:
        if self.replays(tokens):  # a graph has its memory already
            return self._run(tokens, layout)
        hidden = None
        try:
            hidden = self._run(tokens, layout)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            for size, only_wanted in self._row_bytes[len(self._group.history) :]:
                if rows := len(layout.wanted_rows if only_wanted else tokens):
                    self._group.stand_in(rows * size)
        if not self._group.least(int(hidden is not None)) or hidden is None:
            raise StepAbandoned
        return hidden

    def _run(self, tokens: Tensor, layout: ForwardBatch) -> Tensor:
        self._group.history.clear()
        tokens = self._group.gather(tokens)[0]  # some may be known to the first device alone
        return super().__call__(tokens, layout)
