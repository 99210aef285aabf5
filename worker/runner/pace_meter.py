"""Measures how fast a worker gets through one job, and forecasts the tokens that are left.

Hundreds of answers grow together and end late, so this counts tokens as they are computed, and not
lines as they end. The result goes into the job's leases, from which `status` adds up the fleet's.
"""

import time
from collections import Counter, deque
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from batchmill.jobs.records import AnswerUsage
from batchmill.jobs.state.lease import Pace
from batchmill.worker.runner.answer_forecast import AnswerForecast
from batchmill.worker.serving.interface import Progress

SAMPLE_SECONDS = 1.0
_PROMPT_TOKEN_COST = 1 / 3  # beside that of an output token
_REMEMBERED_ANSWERS = 1024
_FEWEST_INTERVALS = 3
_WINDOW_SHARE, _SHORTEST_WINDOW, _LONGEST_WINDOW = 1 / 4, 15, 300  # of the time worked; seconds
_STALL_SECONDS, _STALL_MEDIANS = 3, 5  # a stall is longer than both, as a step may be slow
_DOUBT, _TOLERANCE = 8, 1.25  # nothing is said while so much doubt would raise the forecast more


class _Answer(NamedTuple):
    prompt: int  # computed, and not taken from the cache
    output: int
    has_stopped: bool  # by itself


class _Interval(NamedTuple):
    """From one sample in which tokens had been computed to the next such."""

    seconds: float
    tokens: float


class _Reading(NamedTuple):
    pace: Pace
    stalls_at: float
    tokens_a_request: float  # of a line that needs the engine
    under_way: dict[int, tuple[int, float]]  # by shard: its lines in the engine, and their rest


class PaceMeter:
    """The main thread feeds it, and any thread may call `pace`."""

    def __init__(self) -> None:
        self._answers: deque[_Answer] = deque(maxlen=_REMEMBERED_ANSWERS)
        self._intervals: deque[_Interval] = deque(maxlen=round(_LONGEST_WINDOW / SAMPLE_SECONDS))
        self._counted: dict[int, float] = {}  # the tokens so far of each line in the engine
        self._new_tokens = self._worked_seconds = 0.0
        self._computed_lines = self._copied_lines = 0
        self._advanced_at: float | None = None
        self._reading: _Reading | None = None

    def note_answer(self, line: int, usage: AnswerUsage) -> None:
        prompt, output = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
        self._answers.append(_Answer(prompt, output, "length" not in usage.finish_reasons))
        self._new_tokens += max(_cost(prompt, output) - self._counted.pop(line, 0), 0)
        self._computed_lines += 1

    def note_copy(self) -> None:
        """A line took another's answer. So will a like share of those that have not begun."""
        self._copied_lines += 1

    def sample(self, shards: Mapping[int, Mapping[int, Progress]]) -> None:
        """Take note of the job's lines in the engine, by shard and by line number."""
        counted, self._counted = self._counted, {}
        for lines in shards.values():
            for line, progress in lines.items():
                before = counted.get(line, 0)
                self._counted[line] = max(_cost(progress.prompt, progress.output), before)
                self._new_tokens += self._counted[line] - before
        if not self._new_tokens:
            return
        now = time.monotonic()
        if self._advanced_at is not None:  # the first tokens have waited for the model
            self._intervals.append(_Interval(now - self._advanced_at, self._new_tokens))
        self._advanced_at, self._new_tokens = now, 0
        if len(self._intervals) >= _FEWEST_INTERVALS:
            usual = median(interval.seconds for interval in self._intervals)
            stall = max(_STALL_SECONDS, _STALL_MEDIANS * usual)
            self._reading = self._forecast(shards, self._speed(stall), now + stall)

    def pace(self, shard: int | None = None, unanswered: int = 0) -> Pace | None:
        """The pace for a shard's lease. None during a stall, and until it means something."""
        reading = self._reading
        if reading is None or time.monotonic() > reading.stalls_at:
            return None
        if shard not in reading.under_way:
            return reading.pace
        lines, tokens = reading.under_way[shard]
        # Some of those lines may have been answered since the sample.
        tokens = tokens * min(unanswered / lines, 1)
        tokens += max(unanswered - lines, 0) * reading.tokens_a_request
        return reading.pace.model_copy(update={"tokens_left": tokens})

    def _speed(self, stall: float) -> float:
        """Recent tokens a second, without the stalls."""
        if self._intervals[-1].seconds <= stall:
            self._worked_seconds += self._intervals[-1].seconds
        window = min(max(self._worked_seconds * _WINDOW_SHARE, _SHORTEST_WINDOW), _LONGEST_WINDOW)
        seconds = tokens = 0.0
        for count, interval in enumerate(reversed(self._intervals)):
            if seconds >= window and count >= _FEWEST_INTERVALS:
                break
            if interval.seconds <= stall:
                seconds, tokens = seconds + interval.seconds, tokens + interval.tokens
        return tokens / seconds

    def _forecast(
        self, shards: Mapping[int, Mapping[int, Progress]], speed: float, stalls_at: float
    ) -> _Reading | None:
        answers = self._answers
        running = [progress for lines in shards.values() for progress in lines.values()]
        prompts = [it.prompt for it in answers] + [it.prompt for it in running if it.output]
        if not prompts:
            return None
        mean_prompt = sum(prompts) / len(prompts)
        stopped = (answer.output for answer in answers if answer.has_stopped)
        unstopped = [answer.output for answer in answers if not answer.has_stopped]
        forecast = AnswerForecast(stopped, unstopped + [it.output for it in running if it.can_stop])

        def rest(lines: Mapping[int, Progress], doubt: float = 1) -> float:
            prompt = sum(max(mean_prompt - it.prompt, 0) for it in lines.values() if not it.output)
            alike = Counter((it.output, it.max_output, it.can_stop) for it in lines.values())
            output = sum(
                n * (forecast.tokens_left(length, limit, doubt) if can_stop else limit - length)
                for (length, limit, can_stop), n in alike.items()
            )
            return _cost(prompt, output)

        under_way = {shard: (len(lines), rest(lines)) for shard, lines in shards.items() if lines}
        done = sum(_cost(it.prompt, it.output) for it in answers)
        done += sum(_cost(it.prompt, it.output) for it in running)
        expected = done + sum(tokens for _, tokens in under_way.values())
        if done + sum(rest(lines, _DOUBT) for lines in shards.values()) > _TOLERANCE * expected:
            return None
        tokens_a_request = expected / (len(answers) + len(running))
        requests = self._computed_lines + len(running)
        tokens_a_line = tokens_a_request * requests / (requests + self._copied_lines)
        pace = Pace(at=time.time(), tokens_a_second=speed, tokens_a_line=tokens_a_line)
        return _Reading(pace, stalls_at, tokens_a_request, under_way)


def _cost(prompt: float, output: float) -> float:
    return prompt * _PROMPT_TOKEN_COST + output
