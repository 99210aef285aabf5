"""Gathers a step's biases, penalties, bans and grammar masks, for one kernel to apply."""

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.ops.sampler import LogitEdits, SamplingKernel
from batchmill.worker.engine.sampling.adjustments import AdjustmentTable
from batchmill.worker.engine.sampling.masks import StepMasks
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.transfer import to_device


class LogitsEditor:
    def __init__(self, kernel: SamplingKernel, width: int, device: torch.device) -> None:
        self._kernel = kernel
        self._width = width
        self._device = device
        self._table = AdjustmentTable(device)

    def edit_logits(self, logits: Tensor, states: list[SamplingState]) -> None:
        """Edit in place; there is a row for each state."""
        masks = StepMasks(states, self._width)
        bits = masks.send(self._device)
        adjusted = {row: state.adjustments for row, state in enumerate(states) if state.adjustments}
        ids, amounts = self._table.update(list(adjusted.values()))

        columns = np.zeros((6, len(states)), np.int32)
        rows, requests = np.array(list(adjusted), np.intp), adjusted.values()
        columns[0, rows] = [each.start for each in requests]
        columns[1, rows] = [each.biases for each in requests]
        columns[2, rows] = [len(each.ids) - each.biases for each in requests]
        columns[3].view(np.float32)[rows] = [each.divisor for each in requests]
        columns[4], columns[5] = masks.allowed, masks.asides
        edits = LogitEdits(ids, amounts, bits, *to_device(columns, np.int32, self._device))
        self._kernel.edit(logits, edits._replace(divisor=edits.divisor.view(torch.float32)))
