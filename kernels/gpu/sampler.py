"""Launches the kernels that edit logits, and that choose and score tokens."""

import torch
import triton
from torch import Tensor

from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.gpu.logit_edits import edit_kernel
from batchmill.kernels.gpu.logprobs import argmax_kernel, logprobs_kernel
from batchmill.kernels.gpu.rows import aligned, columns_for
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.gpu.topk_topp import sample_kernel
from batchmill.kernels.ops.sampler import LogitEdits, LogprobsTensors, SamplingTensors

_THREADS = 256
_MOST_LANES = 1024  # the search for a threshold keeps sixteen sums for each
_LEAST_CHUNKS = 64  # so that vocabularies of up to 262,144 share one variant


class TritonSampler:
    def __init__(self, tokens: int, card: Card) -> None:
        self._tokens = tokens
        self._card = card

    def edit(self, logits: Tensor, edits: LogitEdits) -> None:
        rows, width = logits.shape
        assert logits.is_contiguous()
        launch(
            edit_kernel,
            (triton.cdiv(rows, self._card.rows),),
            *(logits, *(tensor.contiguous() for tensor in edits)),
            *(rows, width, edits.masks.shape[1]),
            ROWS=self._card.rows,
            COLUMNS=columns_for(self._card, width),
            num_warps=16,
        )

    def best(self, logits: Tensor) -> Tensor:
        chosen = logits.new_empty(len(logits), dtype=torch.int32)
        self._launch(argmax_kernel, logits, chosen)
        return chosen

    def draw(self, logits: Tensor, params: SamplingTensors) -> tuple[Tensor, Tensor]:
        chosen = logits.new_empty(len(logits), dtype=torch.int32)
        surprises = logits.new_empty(len(logits))
        settings = (column.contiguous() for column in params)
        rows, width = logits.shape
        columns = columns_for(self._card, width)
        # With fewer lanes than threads, one thread could overwrite what another has yet to read.
        lanes = max(_THREADS, min(_MOST_LANES, columns))
        depth = triton.cdiv(width, 2 * lanes)
        lists = logits.new_empty(rows, depth * lanes)
        chunks = max(_LEAST_CHUNKS, triton.next_power_of_2(triton.cdiv(width, columns)))
        tensors = lists, chosen, surprises, *settings
        self._launch(sample_kernel, logits, *tensors, depth=depth, LANES=lanes, CHUNKS=chunks)
        return chosen, surprises

    def score(self, logits: Tensor, targets: Tensor, top: int) -> LogprobsTensors:
        rows, top = len(logits), min(top, self._tokens, logits.shape[1])
        top_ids = logits.new_empty(rows, top, dtype=torch.int32)
        logprobs = LogprobsTensors(logits.new_empty(rows), top_ids, logits.new_empty(rows, top))
        self._launch(logprobs_kernel, logits, targets.contiguous(), *logprobs, top=top)
        return logprobs

    def _launch(self, kernel: object, logits: Tensor, *tensors: Tensor, **options: int) -> None:
        rows, width = logits.shape
        launch(
            kernel,
            (triton.cdiv(rows, self._card.rows),),
            *(aligned(logits), *tensors, rows, width, min(self._tokens, width)),
            **options,
            ROWS=self._card.rows,
            COLUMNS=columns_for(self._card, width),
            num_warps=_THREADS // 32,
        )
