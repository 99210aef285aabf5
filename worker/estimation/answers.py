"""How long the answers will be: a few are written for real, and the others copy their tokens."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.request import Completion, EngineRequest

_STRAGGLERS = 0.1  # the share of answers that may be left unfinished
_LEAST_SECONDS = 5
_MOST_SECONDS = 600


class Script(NamedTuple):
    """A request, and the tokens that the simulation gives it."""

    request: EngineRequest
    tokens: list[int]


class _Answer(NamedTuple):
    request: EngineRequest
    tokens: list[int]
    is_finished: bool

    def length(self, limit: int, guess: float = 0.5) -> int:
        """Under another limit. `guess` is how much of the rest an unfinished answer will use."""
        length = min(len(self.tokens), limit)
        if not self.is_finished:
            return max(round(length + guess * (limit - length)), 1)
        return limit if len(self.tokens) == self.request.max_tokens else length


def can_stop(request: EngineRequest) -> bool:
    """Whether only the model can tell the answer's length."""
    has_end = request.stop_token_ids or request.stop_strings or request.grammar
    return bool(has_end) and request.max_tokens > 1


class Answers:
    """Runs `requests`, which stand for `scale` times as many. Stragglers are not waited for."""

    def __init__(self, engine: Engine, requests: Sequence[EngineRequest], scale: float) -> None:
        self._answers = _run(engine, requests, scale)
        self.count = len(self._answers)
        self.unfinished = sum(not answer.is_finished for answer in self._answers)
        self._alike: defaultdict[Hashable, list[_Answer]] = defaultdict(list)
        for answer in self._answers:
            self._alike[_rules(answer.request)].append(answer)
        lengths = [answer.length(answer.request.max_tokens) for answer in self._answers]
        self._mean_length = sum(lengths) / max(len(lengths), 1)
        self._turns: Counter[Hashable] = Counter()

    def spread(self) -> tuple[float, float, float]:
        """As shares of the mean length: its standard error, and how far the unfinished answers
        could lower it and raise it."""
        if len(self._answers) < 2:
            return 0, 0, 0
        least, likely, most = (
            np.array([it.length(it.request.max_tokens, guess) for it in self._answers])
            for guess in (0, 0.5, 1)
        )
        mean = likely.mean()
        error = likely.std(ddof=1) / math.sqrt(len(likely))
        return error / mean, 1 - least.mean() / mean, most.mean() / mean - 1

    def likely_length(self, request: EngineRequest) -> float:
        is_free = can_stop(request) and self._answers
        return min(request.max_tokens, self._mean_length) if is_free else request.max_tokens

    def script(self, request: EngineRequest) -> Script:
        """A request takes the very tokens of an answer under the same rules, or else its length."""
        length, tokens, rules = request.max_tokens, request.prompt[-256:], _rules(request)
        if can_stop(request) and self._answers:
            answer = self._next(rules, request.max_tokens)
            length, tokens = answer.length(request.max_tokens), answer.tokens or tokens
            if answer.is_finished and _rules(answer.request) == rules and length <= len(tokens):
                return Script(request, tokens)
        ends = request.stop_token_ids or frozenset([0] if can_stop(request) else [])
        free = replace(request, stop_token_ids=ends, stop_strings=(), grammar=None, reasoning=None)
        usable = [token for token in tokens if token not in ends] or [max(ends) + 1]
        tokens = list(islice(cycle(usable), length))
        if length < request.max_tokens:
            tokens[-1] = min(ends)
        return Script(free, tokens)

    def _next(self, rules: Hashable, limit: int) -> _Answer:
        """Answers take turns. One with a far lower limit says little about this request."""

        def fitting(answers: list[_Answer]) -> list[_Answer]:
            return [it for it in answers if limit / 2 <= it.request.max_tokens <= limit * 2]

        alike = self._alike.get(rules, [])
        answers = fitting(alike) or fitting(self._answers) or alike or self._answers
        turn = id(answers[0]), len(answers)
        self._turns[turn] += 1
        return answers[self._turns[turn] % len(answers)]


def _rules(request: EngineRequest) -> Hashable:
    ends = request.stop_token_ids, request.stop_strings, request.min_tokens
    return ends, request.grammar, request.reasoning


def _run(engine: Engine, requests: Sequence[EngineRequest], scale: float) -> list[_Answer]:
    answers, ended = [], 0
    for key, request in enumerate(requests):
        engine.add(key, request)
    started_at, patience = perf_counter(), float(_MOST_SECONDS)
    while engine.busy and (elapsed := perf_counter() - started_at) < patience:
        if ended >= (1 - _STRAGGLERS) * len(requests):  # a larger job is worth a longer wait
            patience = min(patience, max(elapsed * max(2, scale / 32), _LEAST_SECONDS))
        engine.run(engine.plan())
        for key, outcome in engine.take_outcomes():
            ended += 1
            if isinstance(outcome, Completion):
                answers.append(_Answer(requests[key], outcome.tokens, True))
    for sequence in engine.scheduler.running:
        tokens = sequence.tokens[sequence.prompt_length :].tolist()
        answers.append(_Answer(sequence.request, tokens, False))
    for key in range(len(requests)):
        engine.cancel(key)
    engine.take_outcomes()
    # They ended in order of length, which must not become the order of their turns.
    return [answers[index] for index in np.random.default_rng(0).permutation(len(answers))]
