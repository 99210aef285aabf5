"""Runs a scheduled step on the model. It owns the KV cache's tensors, and changes no sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.interface import Batch, Sampler, Scores
from batchmill.worker.engine.choice import Choice
from batchmill.worker.engine.head import Head, Pick, Picks, needs_draw, read_scores
from batchmill.worker.engine.request import TokenScore
from batchmill.worker.engine.scheduler import Chunk
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.transfer import to_device
from batchmill.worker.models.model import Model


class StepResult(NamedTuple):
    picks: dict[Sequence, Pick]
    prompt_scores: dict[Sequence, list[TokenScore]]


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    """A step that the device may still be working on."""

    picking: list[Sequence]
    picks: list[Picks]
    scoring: list[Chunk]  # the positions whose next token is scored
    scores: Scores | None

    def read(self) -> StepResult:
        picks = chain.from_iterable(slab.read() for slab in self.picks)
        prompt_scores = {}
        if self.scores is not None:
            widths = [
                sequence.generation.prompt_logprobs or 0
                for sequence, start, end in self.scoring
                for _ in range(start, end)
            ]
            scores = iter(read_scores(self.scores, widths))
            prompt_scores = {s: list(islice(scores, end - start)) for s, start, end in self.scoring}
        return StepResult(dict(zip(self.picking, picks, strict=True)), prompt_scores)


class Executor:
    def __init__(self, model: Model, sampler: Sampler, blocks: int, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._caches = model.new_caches(blocks)
        self._head = Head(model.logits, sampler, model.config.vocab_size, device)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], choices: Mapping[Sequence, Choice]) -> LaunchedStep:
        first_rows = list(accumulate((end - start for _, start, end in chunks), initial=0))
        row_to_pick: dict[Sequence, int] = {}
        scoring: list[Chunk] = []
        rows_to_score: list[int] = []
        for (sequence, start, end), row in zip(chunks, first_rows, strict=False):
            if end == len(sequence.tokens) and sequence.generation.max_tokens:
                row_to_pick[sequence] = row + end - start - 1
            if sequence.scores_prompt and start < (stop := min(end, sequence.prompt_length - 1)):
                scoring.append(Chunk(sequence, start, stop))
                rows_to_score += range(row, row + stop - start)
        picking = sorted(row_to_pick, key=lambda sequence: needs_draw(choices[sequence]))

        self._copy_blocks(chunks)
        hidden = self._model.forward(
            self._int32([token for s, start, end in chunks for token in s.tokens[start:end]]),
            self._batch(chunks, first_rows),
            self._caches,
            self._int32([row_to_pick[sequence] for sequence in picking] + rows_to_score),
        )
        picks = self._head.pick(hidden[: len(picking)], [choices[s] for s in picking])
        scores = self._score(hidden[len(picking) :], scoring) if scoring else None
        return LaunchedStep(picking, picks, scoring, scores)

    def _copy_blocks(self, chunks: list[Chunk]) -> None:
        copies = [
            (sequence.copy_from, sequence.blocks[len(sequence.path) - 1])
            for sequence, _, _ in chunks
            if sequence.copy_from is not None
        ]
        if copies:
            sources, targets = to_device(np.array(copies).T, np.int64, self._device)
            for cache in self._caches:
                cache.index_copy_(0, targets, cache.index_select(0, sources))

    def _batch(self, chunks: list[Chunk], first_rows: list[int]) -> Batch:
        tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int32)
        for table, (sequence, _, _) in zip(tables, chunks, strict=True):
            table[: len(sequence.blocks)] = sequence.blocks
        sequence_of_row = np.repeat(np.arange(len(chunks)), np.diff(first_rows))
        offsets = np.array([chunk.start for chunk in chunks]) - first_rows[:-1]
        positions = np.arange(first_rows[-1]) + offsets[sequence_of_row]
        arrays = (positions, sequence_of_row, np.array(first_rows), tables)
        return Batch(*(to_device(array, np.int32, self._device) for array in arrays))

    def _score(self, hidden: Tensor, scoring: list[Chunk]) -> Scores:
        targets = [token for s, start, end in scoring for token in s.tokens[start + 1 : end + 1]]
        top = max(chunk.sequence.generation.prompt_logprobs or 0 for chunk in scoring)
        return self._head.score(hidden, targets, top)

    def _int32(self, values: list[int]) -> Tensor:
        return to_device(values, np.int32, self._device)
