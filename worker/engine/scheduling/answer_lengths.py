"""How long a sequence's answer will be, judging by the others of its job.

Short answers end first, so those that have ended are a biased sample. The Kaplan-Meier estimate
corrects for that: it also counts how far the running ones have come.
"""

from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

from batchmill.worker.engine.sequence import Sequence

_BIN_ENDS = sorted({round(2 ** (eighth / 8)) for eighth in range(8 * 32)})
_REMEMBERED = 8192  # answers; then the earlier ones count half
_FIRST_GUESS = 256  # tokens
_BEYOND_LONGEST = 1.25
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly between 0 and 1


class AnswerLengths:
    def __init__(self) -> None:
        self._ended = np.zeros(len(_BIN_ENDS))
        self._unfinished: NDArray[np.int64] = np.zeros(0, np.int64)
        self._ended_by: list[float] | None = None  # the share of answers, for each bin

    def note_answer(self, sequence: Sequence) -> None:
        if sequence.request.can_stop:
            self._ended[bisect_left(_BIN_ENDS, sequence.output_length)] += 1

    def note_unfinished(self, lengths: NDArray[np.int64]) -> None:
        self._unfinished, self._ended_by = lengths, None

    def expected(self, sequence: Sequence) -> int:
        """A length drawn from those of the answers that went further than this one has.

        With their mean, all sequences would seem to end together, at a peak that never comes.
        """
        request, length = sequence.request, sequence.output_length
        if not request.can_stop or request.max_tokens <= length + 1:
            return request.max_tokens
        ended_by = self._ended_by = self._ended_by or self._distribution()
        passed = bisect_right(_BIN_ENDS, length)
        share = ended_by[passed - 1] if passed else 0.0
        share += (1 - share) * ((sequence.key + length) * _GOLDEN_RATIO % 1)
        if (drawn := bisect_right(ended_by, share)) < len(ended_by):
            guess = _BIN_ENDS[drawn]
        else:  # longer than any that has ended
            longest_ended = _BIN_ENDS[bisect_left(ended_by, ended_by[-1])]
            guess = max(int(max(length, longest_ended) * _BEYOND_LONGEST), _FIRST_GUESS)
        return min(max(guess, request.min_tokens), request.max_tokens)

    def _distribution(self) -> list[float]:
        if self._ended.sum() > _REMEMBERED:
            self._ended /= 2
        passed = np.searchsorted(_BIN_ENDS, self._unfinished, side="right")
        went_through = self._ended + np.bincount(passed, minlength=len(_BIN_ENDS) + 1)[1:]
        reached = went_through[::-1].cumsum()[::-1]
        goes_on = 1 - self._ended / np.maximum(reached, 1)
        ended_by: list[float] = (1 - goes_on.cumprod()).tolist()
        return ended_by
