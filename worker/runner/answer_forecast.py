"""How long a job's unfinished answers will be, judging by those that a worker has seen.

Short answers end first, so their mean is too low. The Kaplan-Meier estimate corrects for that: an
answer that is still running, or was cut short, counts as one of at least its length.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

_TAIL_FROM = 2 / 3  # of the longest length seen: beyond that length, answers stop as they did here


class AnswerForecast:
    def __init__(self, stopped: Iterable[int], unstopped: Iterable[int]) -> None:
        stops = Counter(stopped)
        lengths = stops + Counter(unstopped)
        self._lengths = [0]
        self._survival = [1.0]  # the share of answers that go beyond each of those lengths
        self._means = [0.0]  # the mean answer, if it were cut at each
        at_risk = lengths.total()
        for length, answers in sorted(lengths.items()):
            self._means.append(self._means[-1] + self._survival[-1] * (length - self._lengths[-1]))
            self._survival.append(self._survival[-1] * (1 - stops[length] / at_risk))
            self._lengths.append(length)
            at_risk -= answers
        start = self._lengths[-1] * _TAIL_FROM
        late_tokens = sum((length - start) * n for length, n in lengths.items() if length > start)
        late_stops = sum(n for length, n in stops.items() if length > start)
        self._tokens_a_stop = late_tokens / late_stops if late_stops else math.inf

    def tokens_left(self, length: int, limit: int, doubt: float = 1) -> float:
        """What an answer of this length is expected to add, if it may reach `limit`.

        Nothing is known of answers beyond the longest so far. On average they are taken to go on
        for at most `doubt` times that length, so that a huge limit does not count.
        """
        longest = self._lengths[-1]
        left = self._mean_cut_at(min(limit, longest)) - self._mean_cut_at(min(length, longest))
        if limit > longest:
            tail = min(self._tokens_a_stop, doubt * max(longest, 1))
            left += self._survival[-1] * tail * -math.expm1((longest - limit) / tail)
        share = self._survival[bisect_right(self._lengths, length) - 1]
        return max(left, 0) / share if share else 0

    def _mean_cut_at(self, length: int) -> float:
        at = bisect_right(self._lengths, length) - 1
        return self._means[at] + self._survival[at] * (length - self._lengths[at])
