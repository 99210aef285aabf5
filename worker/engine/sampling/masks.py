"""Which tokens each row of a step may take, as a bit for each token."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchmill.kernels.ops.sampler import NO_MASK, mask_words
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.grammar import Constraint, fill_masks
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.transfer import staged


class StepMasks:
    """A row under a grammar has a mask of its own. Rows that ban or force alike share one."""

    def __init__(self, states: list[SamplingState], width: int) -> None:
        self._width = width
        self._states = states
        self._constraints: dict[int, Constraint] = {}  # by row
        self._shared: dict[tuple[frozenset[int], bool], int] = {}
        self._count = 0
        self.allowed = [NO_MASK] * len(states)
        self.asides = [NO_MASK] * len(states)
        for row, state in enumerate(states):
            if (forced := state.forced) is not None:
                self.allowed[row] = self._share(frozenset([forced]), are_banned=False)
            elif state.constraint and not (state.reasoning and state.reasoning.is_thinking):
                self._constraints[row], self.allowed[row] = state.constraint, self._new_mask()
                if asides := state.asides:
                    self.asides[row] = self._share(frozenset(asides), are_banned=False)
            elif banned := state.banned:
                self.allowed[row] = self._share(banned, are_banned=True)

    def send(self, device: torch.device) -> Tensor:
        """Fill the masks in. A grammar that fails loses its mask, and the step goes on."""
        constraints = [(each, self.allowed[row]) for row, each in self._constraints.items()]
        words = mask_words(constraints[0][0].vocabulary_size if constraints else self._width)
        masks, send = staged((max(self._count, 1), words), device)
        for (tokens, are_banned), index in self._shared.items():
            masks[index] = _mask_of(tokens, are_banned, self._width, words)
        fill_masks(constraints, masks)
        for row, constraint in self._constraints.items():
            state = self._states[row]
            try:
                constraint.check()
            except RequestFailed as failure:
                state.failure, self.allowed[row] = failure, NO_MASK
                continue
            if banned := state.banned:  # it narrows a grammar, unless that would leave nothing
                narrowed = masks[self.allowed[row]] & _mask_of(banned, True, self._width, words)
                if narrowed.any():
                    masks[self.allowed[row]] = narrowed
        return send()

    def _new_mask(self) -> int:
        self._count += 1
        return self._count - 1

    def _share(self, tokens: frozenset[int], are_banned: bool) -> int:
        if (tokens, are_banned) not in self._shared:
            self._shared[tokens, are_banned] = self._new_mask()
        return self._shared[tokens, are_banned]


@lru_cache(maxsize=256)
def _mask_of(tokens: frozenset[int], are_banned: bool, width: int, words: int) -> NDArray[np.int32]:
    """These tokens, or all the others below `width`."""
    bits = np.zeros(32 * words, bool)
    bits[:width] = are_banned
    bits[[token for token in tokens if token < width]] = not are_banned
    return np.packbits(bits, bitorder="little").view(np.int32)
