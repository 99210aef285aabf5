"""The real `ModelServer`: a frontend for text, and a supervised engine for tokens."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from batchmill.jobs import logs
from batchmill.jobs.endpoints.base import Request
from batchmill.worker import sources
from batchmill.worker.engine.ipc.child import ENGINE_COMMAND
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.request import Completion, Outcome, RequestFailed
from batchmill.worker.engine.settings import Environment, MachineOptions
from batchmill.worker.errors import DiskFull, ModelUnavailable
from batchmill.worker.frontend import Frontend
from batchmill.worker.frontend.endpoints.base import Draft, Prepared
from batchmill.worker.frontend.processing.prompts import Tokenized
from batchmill.worker.models.config import read_config
from batchmill.worker.models.quantization import refuse_quantizing_twice
from batchmill.worker.serving.backlog import Backlog
from batchmill.worker.serving.devices import refuse_early
from batchmill.worker.serving.interface import Answer, PinnedModel, Progress
from batchmill.worker.serving.tokenizing import TokenizingQueue
from batchmill.worker.sources import cache
from batchmill.worker.supervision.supervisor import Supervisor

# Engine requests that may be queued: two full batches, so that one is always ready to follow.
_BACKLOG = {"cpu": 512, "gpu": 2048}
# The backlog is weighed in log-probabilities. An engine request counts as this many at least, or
# as fewer if --max-sequences asks for more requests: the bound on their memory stays.
_MIN_WEIGHT = 1 << 16
_LOGPROBS_PER_POLL = 50_000  # as JSON they take eight times as much memory as packed
_CONFIRM_SECONDS = 30  # files that take longer to fetch again are left to a new `load`


class _Drafted(NamedTuple):
    key: int
    draft: Draft
    job: str
    share: float


@dataclass(slots=True)
class _Pending:
    """A request in the engine. `parts` are the keys of its engine requests."""

    prepared: Prepared[Request]
    parts: list[int]
    completions: dict[int, Completion] = field(default_factory=dict)
    logprobs: int = 0  # in those completions

    def progress(self, computed: Mapping[int, tuple[int, int]]) -> Progress:
        prompt = output = max_output = 0
        for part, request in zip(self.parts, self.prepared.engine_requests, strict=True):
            if ended := self.completions.get(part):
                tokens = len(request.prompt) - ended.cached_tokens, len(ended.tokens)
            else:
                tokens = computed.get(part, (0, 0))
            prompt, output = prompt + tokens[0], output + tokens[1]
            max_output += tokens[1] if ended else request.max_tokens
        return Progress(prompt, output, max_output, self.prepared.engine_requests[0].can_stop)


class EngineServer:
    def __init__(self, machine: MachineOptions, command: Sequence[str] = ENGINE_COMMAND) -> None:
        self._machine = machine
        self._command = command
        self._supervisor = Supervisor(machine.hang_seconds, command)
        self._is_engine_fresh = True  # it starts now, and takes the first model
        self._loaded: tuple[PinnedModel, Environment] | None = None
        self._holds = ExitStack()  # on the model's cached files, which a restart reads again
        self._frontend: Frontend | None = None
        self._part_keys = count()
        self._tokenizing: TokenizingQueue | None = None
        self._drafts: dict[int, _Drafted] = {}  # by their tickets, which hold room in the backlog
        self._tickets: dict[int, int] = {}
        self._pending: dict[int, _Pending] = {}
        self._request_of_part: dict[int, int] = {}
        self._backlog = Backlog(_BACKLOG["cpu"] * _MIN_WEIGHT)
        self._min_weight = _MIN_WEIGHT
        self._unrendered: dict[int, _Pending] = {}  # requests whose parts have all ended
        self._answers: dict[int, Answer] = {}

    def pin(self, name: str) -> str:
        return sources.pin(name)

    def base_of(
        self, name: str, revision: str, given: str | None, give_up: Callable[[], bool]
    ) -> str | None:
        return sources.base_of(name, revision, given, give_up)

    def pin_base(self, base: str) -> str:
        return sources.pin_base(base)

    def load(self, model: PinnedModel, give_up: Callable[[], bool]) -> Environment:
        if self._loaded and self._loaded[0] == model:
            return self._loaded[1]
        refuse_early(self._machine)
        with ExitStack() as holds:
            try:
                if self._loaded and cache.bound() is not None:
                    # The old model must not count against the bound, but a base of both stays.
                    _fetch(model, give_up, holds, weights=False)
                    self.close()
                folder = _fetch(model, give_up, holds)
            except DiskFull:
                if not self._loaded:
                    raise
                self.close()  # the disk may have room for only one of the two models
                folder = _fetch(model, give_up, holds)
            frontend = Frontend(folder, read_config(folder))
            if not self._is_engine_fresh:
                self.close()
                self._supervisor = Supervisor(self._machine.hang_seconds, self._command)
            self._holds = holds.pop_all()
        self._is_engine_fresh = False
        try:
            cache.trim()
            load = Load(folder, self._machine, model.quantize, model.dtype, model.kv_dtype)
            environment = self._supervisor.load(load, give_up, partial(_confirm_files, model))
        except BaseException:
            self.close()
            raise
        self._frontend, self._loaded = frontend, (model, environment)
        kind = "cpu" if environment.device == "cpu" else "gpu"
        requests = max(_BACKLOG[kind], 2 * (self._machine.max_sequences or 0))
        self._min_weight = max(_BACKLOG[kind] * _MIN_WEIGHT // requests, 1)
        self._backlog = Backlog(requests * self._min_weight)
        self._tokenizing = TokenizingQueue(frontend.tokenizer.encoder, self._start)
        return environment

    def room(self, job: str | None = None, share: float = 1) -> int:
        return math.ceil(self._backlog.room(job, share) / self._min_weight)

    def submit(
        self, key: int, request: Request, seed: int, today: date, job: str = "", share: float = 1
    ) -> None:
        assert self._frontend is not None and self._tokenizing is not None, "no model is loaded"
        try:
            draft = self._frontend.draft(request, seed, today, job)
        except RequestFailed as failure:
            self._answers[key] = Answer(key, failure)
            return
        ticket = next(self._part_keys)  # a cancelled key may come again
        self._drafts[ticket], self._tickets[key] = _Drafted(key, draft, job, share), ticket
        self._backlog.add(ticket, job, draft.choices * max(draft.logprobs, self._min_weight), share)
        if draft.texts:
            self._tokenizing.add(ticket, draft.texts)
        else:
            self._start(ticket, {})

    def tells_dates_apart(self, request: Request, one: date, other: date) -> bool:
        assert self._frontend is not None, "no model is loaded"
        return self._frontend.tells_dates_apart(request, one, other)

    def notice(self, request: Request) -> str | None:
        assert self._frontend is not None, "no model is loaded"
        return self._frontend.notice(request)

    def cancel(self, key: int) -> None:
        self._answers.pop(key, None)
        if key in self._tickets:
            self._take_draft(self._tickets[key])
        if pending := self._pending.pop(key, None) or self._unrendered.pop(key, None):
            for part in pending.parts:
                self._backlog.discard(part)
                if self._request_of_part.pop(part, None) is not None:
                    self._supervisor.cancel(part)

    def poll(self, timeout: float) -> list[Answer]:
        if self._tokenizing is None:
            return []
        self._tokenizing.flush()
        try:
            outcomes = self._supervisor.poll(0 if self._answers or self._unrendered else timeout)
        except ModelUnavailable:
            self.close()
            raise
        for part, outcome in outcomes:
            if part in self._request_of_part:  # unless a sibling has just failed
                self._record(self._request_of_part.pop(part), part, outcome)
        self._render_some()
        answers, self._answers = self._answers, {}
        return list(answers.values())

    def progress(self) -> dict[int, Progress]:
        computed = self._supervisor.computed
        return {key: pending.progress(computed) for key, pending in self._pending.items()}

    def close(self) -> None:
        self._supervisor.close()
        self._holds.close()
        self._is_engine_fresh = False
        self._loaded = self._frontend = self._tokenizing = None
        self._drafts.clear()
        self._tickets.clear()
        self._pending.clear()
        self._request_of_part.clear()
        self._unrendered.clear()
        self._backlog = Backlog(self._backlog.size)
        self._answers.clear()

    def _take_draft(self, ticket: int) -> _Drafted:
        drafted = self._drafts.pop(ticket)
        del self._tickets[drafted.key]
        self._backlog.discard(ticket)
        return drafted

    def _start(self, ticket: int, tokenized: Tokenized) -> None:
        if ticket not in self._drafts:  # it was cancelled
            return
        key, draft, job, share = self._take_draft(ticket)
        try:
            prepared = draft.finish(tokenized)
        except RequestFailed as failure:
            self._answers[key] = Answer(key, failure)
            return
        except Exception as error:  # a bug that one request provokes must cost only that one
            logs.fault("request_fault", "A request could not be started.")
            message = f"The worker could not start this request ({type(error).__name__})."
            self._answers[key] = Answer(key, RequestFailed("engine_crashed", message))
            return
        parts = [next(self._part_keys) for _ in prepared.engine_requests]
        self._pending[key] = _Pending(prepared, parts)
        for part, engine_request in zip(parts, prepared.engine_requests, strict=True):
            self._request_of_part[part] = key
            logprobs = prepared.expected_logprobs(engine_request)
            self._backlog.add(part, job, max(logprobs, self._min_weight), share)
            is_usual = share == engine_request.share  # then it need not be copied
            self._supervisor.add(
                part, engine_request if is_usual else replace(engine_request, share=share)
            )

    def _record(self, key: int, part: int, outcome: Outcome) -> None:
        assert self._frontend is not None
        pending = self._pending[key]
        if isinstance(outcome, RequestFailed):
            self.cancel(key)
            self._answers[key] = Answer(key, self._frontend.explain(pending.prepared, outcome))
            return
        pending.completions[part] = outcome
        logprobs = sum(part.size for part in (outcome.logprobs, outcome.prompt_logprobs) if part)
        pending.logprobs += logprobs
        self._backlog.set_weight(part, logprobs)
        if len(pending.completions) == len(pending.parts):
            self._unrendered[key] = self._pending.pop(key)

    def _render_some(self) -> None:
        """Render the smallest answers. The others wait until the runner has stored these."""
        rendered = 0
        for key, pending in sorted(self._unrendered.items(), key=lambda item: item[1].logprobs):
            if rendered >= _LOGPROBS_PER_POLL:
                return
            rendered += pending.logprobs
            del self._unrendered[key]
            for part in pending.parts:
                self._backlog.discard(part)
            self._answers[key] = Answer(key, self._render(pending))

    def _render(self, pending: _Pending) -> dict[str, Any] | RequestFailed:
        assert self._frontend is not None
        completions = [pending.completions[part] for part in pending.parts]
        try:
            return self._frontend.render(pending.prepared, completions)
        except RequestFailed as failure:
            return failure
        except Exception as error:  # a bug that one answer provokes must cost only that one
            logs.fault("request_fault", "An answer could not be written.")
            message = f"The worker could not write this answer ({type(error).__name__})."
            return RequestFailed("engine_crashed", message)


def _fetch(
    model: PinnedModel, give_up: Callable[[], bool], holds: ExitStack, weights: bool = True
) -> Path:
    fetch = partial(sources.fetch, model.name, model.revision, give_up=give_up, holds=holds)
    if model.quantize:
        refuse_quantizing_twice(read_config(fetch(weights=False)).quantization, model.quantize)
    return fetch(weights=weights)


def _confirm_files(model: PinnedModel) -> None:
    deadline = time.monotonic() + _CONFIRM_SECONDS
    with ExitStack() as holds:
        sources.fetch(
            model.name, model.revision, give_up=lambda: time.monotonic() > deadline, holds=holds
        )
