"""Each sequence's sampling settings, as arrays with the sequence table's indices."""

import math
from operator import contains
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchmill.kernels.interface import NO_TOKEN
from batchmill.worker.engine.request import EngineRequest, FinishReason, RequestFailed
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.sequence_table import Indices, Table

NO_LOGPROBS = -1

_GREEDY_BELOW = 1e-5
_GREEDY = 1.0, 1.0, 0, 1.0, math.inf  # only the best tokens stay, and the first is taken
_MAX_SURPRISE = 4  # its place among the settings
_BEST, _DRAWN, _EDITED = range(3)


class SamplingBatch(NamedTuple):
    """How to sample each row: the first take their best token, and the others draw one."""

    settings: NDArray[np.float32]  # [6, rows], the fields of `SamplingTensors`
    logprobs: NDArray[np.int64]  # the number of alternatives, or NO_LOGPROBS
    first_drawn: int
    edited: list[SamplingState]  # of the last rows, whose logits are edited before the draw

    @property
    def first_edited(self) -> int:
        return len(self.logprobs) - len(self.edited)

    def part(self, start: int, end: int) -> "SamplingBatch":
        return SamplingBatch(
            self.settings[:, start:end],
            self.logprobs[start:end],
            max(min(self.first_drawn, end) - start, 0),
            self.edited[max(start - self.first_edited, 0) : max(end - self.first_edited, 0)],
        )


class SamplingTable(Table):
    def __init__(self) -> None:
        self._settings = self.column(np.float32, len(_GREEDY))
        self._seeds = self.column(np.uint64)
        self._is_drawn = self.column(bool)
        self._logprobs = self.column()
        self._stop_tokens = self.column(object)
        self._has_state = self.column(bool)
        self._states = self.column(object)

    def add(self, index: int, request: EngineRequest, state: SamplingState | None) -> None:
        self.make_room_for(index)
        sampling = request.sampling
        self._is_drawn[index] = is_drawn = sampling.temperature >= _GREEDY_BELOW
        if is_drawn:
            temperature, top_k = min(sampling.temperature, 1e30), min(sampling.top_k, 2**24)
            surprise = state.max_surprise if state else math.inf
            self._settings[index] = temperature, sampling.min_p, top_k, sampling.top_p, surprise
        else:
            self._settings[index] = _GREEDY
        self._seeds[index] = sampling.seed % 2**64
        self._logprobs[index] = NO_LOGPROBS if request.logprobs is None else request.logprobs
        self._stop_tokens[index] = request.stop_token_ids
        self._has_state[index], self._states[index] = state is not None, state

    def remove(self, index: int) -> None:
        self._states[index] = None

    def batch(self, indices: Indices, lengths: NDArray[np.int64]) -> tuple[Indices, SamplingBatch]:
        """An order for sequences whose outputs have these lengths, and their batch in it."""
        kinds = np.where(self._is_drawn[indices], _DRAWN, _BEST)
        stateful = self._has_state[indices].nonzero()[0]
        states = self._states[indices[stateful]]
        edits = np.array([state.edits_logits for state in states], bool)
        kinds[stateful[edits]] = _EDITED
        order = kinds.argsort(kind="stable")
        indices, first_drawn = indices[order], int(np.count_nonzero(kinds == _BEST))
        settings = np.zeros((len(_GREEDY) + 1, len(indices)), np.float32)
        if first_drawn < len(indices):
            settings[:-1] = self._settings[indices].T
            settings[-1] = uniforms(self._seeds[indices], lengths[order]) * self._is_drawn[indices]
        edited = states[edits].tolist()
        return order, SamplingBatch(settings, self._logprobs[indices], first_drawn, edited)

    def accept(
        self, indices: Indices, tokens: NDArray[np.int32], surprises: NDArray[np.float32]
    ) -> dict[int, FinishReason | RequestFailed]:
        """Take each sequence's next token. Returns those that stop or fail with it, by index."""
        is_stop = map(contains, self._stop_tokens[indices].tolist(), tokens.tolist())
        endings: dict[int, FinishReason | RequestFailed] = {}
        for index in indices[np.fromiter(is_stop, bool, len(indices))].tolist():
            endings[index] = "stop"
        for index in indices[tokens == NO_TOKEN].tolist():
            message = "No token is allowed next. Lower min_tokens, or simplify the format."
            endings[index] = RequestFailed("invalid_request", message, "min_tokens")

        stateful = self._has_state[indices]
        columns = (column[stateful].tolist() for column in (indices, tokens, surprises))
        for index, token, surprise in zip(*columns, strict=True):
            state = self._states[index]
            try:
                if state.failure:
                    raise state.failure
                if index not in endings and state.accept(token, surprise):
                    endings[index] = "stop"
            except RequestFailed as failure:
                endings[index] = failure
            if state.request.sampling.mirostat and self._is_drawn[index]:
                self._settings[index, _MAX_SURPRISE] = state.max_surprise
        return endings


def uniforms(seeds: NDArray[np.uint64], places: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each token's random number in [0, 1): a hash of the seed and the token's place."""
    words = _scramble(_scramble(seeds) + places.astype(np.uint64))
    return (words >> np.uint64(40)).astype(np.float32) / np.float32(2**24)  # exact


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
