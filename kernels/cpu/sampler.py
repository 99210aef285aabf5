"""Editing logits, and choosing and scoring tokens."""

from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import new
from batchmill.kernels.ops.sampler import LogitEdits, LogprobsTensors, SamplingTensors


class CpuSampler:
    def __init__(self, native: ModuleType, tokens: int) -> None:
        self._native = native
        self._tokens = tokens

    def edit(self, logits: Tensor, edits: LogitEdits) -> None:
        self._native.edit(logits.numpy(), *(tensor.contiguous().numpy() for tensor in edits))

    def best(self, logits: Tensor) -> Tensor:
        tokens, chosen = new(torch.int32, len(logits))
        self._native.best(logits.numpy(), self._tokens, chosen)
        return tokens

    def draw(self, logits: Tensor, params: SamplingTensors) -> tuple[Tensor, Tensor]:
        tokens, chosen = new(torch.int32, len(logits))
        surprises, bits = new(torch.float32, len(logits))
        settings = (column.contiguous().numpy() for column in params)
        self._native.draw(logits.numpy(), self._tokens, *settings, chosen, bits)
        return tokens, surprises

    def score(self, logits: Tensor, targets: Tensor, top: int) -> LogprobsTensors:
        rows, top = len(logits), min(top, self._tokens)
        logprobs, chosen = new(torch.float32, rows)
        top_ids, ids = new(torch.int32, rows, top)
        top_logprobs, values = new(torch.float32, rows, top)
        self._native.score(logits.numpy(), self._tokens, targets.numpy(), chosen, ids, values)
        return LogprobsTensors(logprobs, top_ids, top_logprobs)
