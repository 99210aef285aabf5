"""The sample's lines on their way to the engine and back, with the time that the runner takes."""

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import orjson

from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.records import Line
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store
from batchmill.worker.engine.request import Completion, Outcome, RequestFailed
from batchmill.worker.estimation.sample import Stretch
from batchmill.worker.frontend import Frontend
from batchmill.worker.frontend.endpoints.base import Prepared

_RENDERED_LINES = 64


class PreparedLine(NamedTuple):
    prepared: Prepared[Any]
    inherited: list[int]  # for each engine request, the tokens that earlier lines would cache


class LinePreparer:
    def __init__(self, frontend: Frontend, job: Job) -> None:
        self._frontend = frontend
        self._job = job
        self._prepared: dict[int, Prepared[Any] | None] = {}
        self._seconds: list[float] = []

    @property
    def seconds_per_line(self) -> float:
        """The first line is left out, as it compiles the chat template."""
        later = self._seconds[1:] or self._seconds
        return sum(later) / len(later)

    def prepare(self, line: Line) -> Prepared[Any] | None:
        """None for a line that fails."""
        if line.number not in self._prepared:
            self._prepared[line.number] = self._prepare(line)
        return self._prepared[line.number]

    def prepare_stretch(self, stretch: Stretch) -> list[PreparedLine]:
        """Its lines that do not fail. The job's first prefix counts as inherited too."""
        good = list(filter(None, map(self.prepare, stretch.lines)))
        prompts = [request.prompt for each in good for request in each.engine_requests]
        before = self.prepare(stretch.before) if stretch.before else good and good[-1]
        prefix: list[int] = []
        if before and prompts and (stretch.before or len(good) > 1):
            prefix = prompts[0][: _shared(before.engine_requests[-1].prompt, prompts[0])]
        return [
            PreparedLine(
                each, [_shared(prefix, request.prompt) for request in each.engine_requests]
            )
            for each in good
        ]

    def _prepare(self, line: Line) -> Prepared[Any] | None:
        job, started_at = self._job, perf_counter()
        try:
            try:
                request = parse_request(line.url, line.body)
                prepared = self._frontend.prepare(request, line.seed(job.options.seed), job.date)
                pickle.dumps(prepared.engine_requests)
            finally:
                self._seconds.append(perf_counter() - started_at)
            self._frontend.try_grammars(prepared)
        except Exception:  # as in a worker, a bug that one request provokes fails only that one
            return None
        return prepared


def _shared(one: list[int], other: list[int]) -> int:
    """The length of their common prefix."""
    if other[: len(one)] == one:
        return len(one)
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, len(other))


def new_tokens(lines: Sequence[PreparedLine]) -> int:
    """About how many prompt tokens a stretch computes."""
    prompts = [request.prompt for line in lines for request in line.prepared.engine_requests]
    if not prompts:
        return 0
    before = [prompts[0][: lines[0].inherited[0]], *prompts]
    return sum(len(prompt) - _shared(last, prompt) for last, prompt in pairwise(before))


class Written(NamedTuple):
    """What one line's answer costs once the engine has given it."""

    render_seconds: float
    store_seconds: float  # to write its record once, and read it with a checksum


def time_writing(
    frontend: Frontend, store: Store, answers: Sequence[tuple[Prepared[Any], list[Completion]]]
) -> Written:
    if not (some := answers[:: len(answers) // _RENDERED_LINES + 1]):
        return Written(0, 0)

    def render(prepared: Prepared[Any], completions: list[Completion]) -> bytes:
        with suppress(Exception):  # made-up tokens need not fit a format
            return orjson.dumps(frontend.render(prepared, pickle.loads(pickle.dumps(completions))))
        return b""

    for answer in some:  # the frontend's tables of tokens fill early in a job
        render(*answer)
    started_at = perf_counter()
    data = b"\n".join(render(*answer) for answer in some)
    rendered_at = perf_counter()
    with store.upload("records") as upload:
        upload.write(data)
        hashlib.sha256(data)
        stored_at = perf_counter()
    return Written((rendered_at - started_at) / len(some), (stored_at - rendered_at) / len(some))


def answers_of(
    lines: Sequence[PreparedLine], outcomes: Mapping[int, Outcome]
) -> tuple[list[tuple[Prepared[Any], list[Completion]]], int]:
    """Each line that was answered in full with its completions, and how many lines failed."""
    answers, failed, first = [], 0, 0
    for prepared, _ in lines:
        keys = range(first, first := first + len(prepared.engine_requests))
        parts = [outcomes.get(key) for key in keys]
        completions = [part for part in parts if isinstance(part, Completion)]
        failed += any(isinstance(part, RequestFailed) for part in parts)
        if len(completions) == len(parts):
            answers.append((prepared, completions))
    return answers, failed
