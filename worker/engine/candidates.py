"""A step's part in scoring `EngineRequest.candidates`. Other prompt positions get no logits."""

from dataclasses import replace
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.sampling.sampler import Sampler
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.sequence_table import Indices
from batchmill.worker.engine.transfer import to_device


class CandidateScores(NamedTuple):
    """The logprobs of a step's candidates, on their way to the host."""

    chunks: Chunks
    counts: list[int]  # of each chunk
    logprobs: Tensor

    def read(self) -> list[tuple[Sequence, list[float]]]:
        logprobs = iter(self.logprobs.tolist())
        by_chunk = [list(islice(logprobs, count)) for count in self.counts]
        pairs = zip(self.chunks.sequences, by_chunk, strict=True)
        return list(compress(pairs, self.chunks.is_running.tolist()))


def with_candidates(chunks: Chunks, first_rows: Indices) -> tuple[Chunks, Indices]:
    """The parts of the chunks whose positions have candidates, and their rows in the batch."""
    table, indices = chunks.table, chunks.indices
    starts = np.maximum(chunks.starts, table.candidates_start[indices])
    ends = np.minimum(chunks.ends, table.prompt_length[indices])
    has_any, offsets = starts < ends, first_rows[:-1] - chunks.starts
    rows = map(np.arange, (starts + offsets)[has_any], (ends + offsets)[has_any])
    parts = replace(chunks, starts=starts, ends=ends)[has_any]
    return parts, np.concatenate([first_rows[:0], *rows])


def score_candidates(sampler: Sampler, hidden: Tensor, parts: Chunks) -> CandidateScores | None:
    """`hidden` ends with the rows of `parts`. Those of sequences that have stopped are left out."""
    lengths, is_running = parts.ends - parts.starts, parts.is_running
    if not (running := parts[is_running]):
        return None
    rows = len(hidden) - lengths.sum() + is_running.repeat(lengths).nonzero()[0]
    by_chunk = [
        s.request.candidates[start - s.candidates_start : end - s.candidates_start]
        for s, start, end in running
    ]
    targets = [tokens for positions in by_chunk for tokens in positions]
    taken = hidden.index_select(0, to_device(rows, np.int32, hidden.device))
    counts = [sum(map(len, positions)) for positions in by_chunk]
    return CandidateScores(running, counts, sampler.score_several(taken, targets))
