"""Restarts an engine that crashes or hangs, and still answers every request exactly once."""

import logging
import time
from collections.abc import Callable, Sequence

from batchmill.worker.engine.ipc.child import ENGINE_COMMAND, EngineProcess, Exited
from batchmill.worker.engine.ipc.messages import Add, Cancel, Load, StepReport
from batchmill.worker.engine.request import EngineRequest, Outcome, RequestFailed
from batchmill.worker.engine.settings import Environment
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.supervision.suspects import Suspects

_LONGEST_WAIT = 0.25  # seconds; silence is counted in such waits, so a paused worker sees no hang
_SLOW_STEP_MARGIN = 10  # a hang is also this many times the longest silence that did end
_LOAD_MARGIN = 30  # loading may be silent for this many times as long as a step
_GATHER_SECONDS = 0.01  # messages go together, since each sending wakes three threads

log = logging.getLogger("batchmill.worker.supervision.supervisor")  # its name is a log event


class Supervisor:
    """Runs one model. Its process starts at once, to import torch while the model is fetched."""

    def __init__(self, hang_seconds: float, command: Sequence[str] = ENGINE_COMMAND) -> None:
        self.computed: dict[int, tuple[int, int]] = {}  # by key: prompt and output tokens so far
        self._hang_seconds = hang_seconds
        self._command = command
        self._process = EngineProcess(command)
        self._load: Load | None = None
        self._environment: Environment | None = None
        self._confirm_files: Callable[[], None] = lambda: None
        self._loading = True
        self._silence = self._longest_silence = 0.0
        self._unanswered: dict[int, EngineRequest] = {}
        self._sent: set[int] = set()
        self._gathered: list[Add | Cancel] = []  # these count as sent
        self._flushed_at = 0.0
        self._started: set[int] = set()
        self._has_cancelled = False  # whether a request that this process had was cancelled
        self._suspects = Suspects()

    def load(
        self,
        load: Load,
        give_up: Callable[[], bool],
        confirm_files: Callable[[], None] = lambda: None,
    ) -> Environment:
        """`confirm_files` is called around each restart, and raises if the model has changed."""
        self._load = load
        self._process.send(load)
        while self._loading:
            if give_up():
                raise ModelUnavailable("The worker stopped while it loaded the model.")
            self._await_load(_LONGEST_WAIT)
        assert self._environment is not None
        self._confirm_files = confirm_files
        return self._environment

    def add(self, key: int, request: EngineRequest) -> None:
        self._unanswered[key] = request
        if self._suspects.isolated is None:
            self._send(key)

    def cancel(self, key: int) -> None:
        if key in self._sent:
            self._gathered.append(Cancel(key))
            self._flush()  # no poll may follow
            self._has_cancelled = True
        self._forget(key)

    def poll(self, timeout: float) -> list[tuple[int, Outcome]]:
        """The outcomes that are ready, waiting up to `timeout` seconds for the first."""
        deadline = time.monotonic() + timeout
        ended: list[tuple[int, Outcome]] = []
        while True:
            self._flush()
            wait = 0.0 if ended else min(deadline - time.monotonic(), _LONGEST_WAIT)
            try:
                heard = self._await_load(wait) if self._loading else self._await_step(wait, ended)
            except ModelError as error:  # it loaded before, so let a new load judge the model
                raise ModelUnavailable(str(error)) from error
            if not heard and (ended or time.monotonic() >= deadline):
                return ended

    def close(self) -> None:
        self._process.kill()
        self._process.wait()  # for its memory, and to leave no zombie where nothing reaps them

    def _receive(self, wait: float) -> object | None:
        began = time.monotonic()
        message = self._process.receive(wait)
        if message is not None:
            if not self._loading:
                self._longest_silence = max(self._longest_silence, self._silence)
            self._silence = 0.0
        elif self._loading or self._sent:
            self._silence += min(time.monotonic() - began, 2 * _LONGEST_WAIT)
        return message

    def _await_load(self, wait: float) -> bool:
        match self._receive(wait):
            case Environment() as environment:
                if self._environment not in (None, environment):
                    raise ModelUnavailable("The engine came back with other kernels than before.")
                self._confirm_files()
                self._environment, self._loading = environment, False
                return True
            case ModelError() | ModelUnavailable() as error:
                raise error
            case Exited() as exited:
                raise exited.while_loading()
        if self._silence > _LOAD_MARGIN * self._hang_seconds:
            raise ModelUnavailable(f"The model did not load in {self._silence:.0f} seconds.")
        return False

    def _await_step(self, wait: float, outcomes: list[tuple[int, Outcome]]) -> bool:
        match self._receive(wait):
            case StepReport(ended, starting, computed):
                # A pre-empted request is not in the report, and keeps what it had.
                self.computed |= {k: n for k, n in (computed or {}).items() if k in self._sent}
                self._started.update(self._sent.intersection(starting))
                for key, outcome in ended:
                    if key in self._unanswered:
                        outcomes.append((key, outcome))
                        self._forget(key)
                return True
            case Exited(killed=True):
                outcomes += self._restart("out_of_memory", "was killed, most likely for memory")
            case Exited() as exited:
                outcomes += self._restart("engine_crashed", f"crashed ({exited})")
        if self._silence > max(self._hang_seconds, _SLOW_STEP_MARGIN * self._longest_silence):
            outcomes += self._restart("request_timeout", f"hung for {self._silence:.0f} seconds")
        return False

    def _restart(self, code: str, what_happened: str) -> list[tuple[int, Outcome]]:
        # If none had started, the engine died while it added one, or on one that is now cancelled.
        suspects = sorted(self._started or (() if self._has_cancelled else self._sent))
        log.warning("The engine %s with %d in flight; restarting.", what_happened, len(suspects))
        self.close()
        self._process = EngineProcess(self._command)
        self._confirm_files()
        assert self._load is not None
        self._process.send(self._load)
        self._loading, self._silence, self._has_cancelled = True, 0.0, False
        self._sent.clear()
        self._gathered.clear()
        self._started.clear()
        self.computed.clear()

        outcomes: list[tuple[int, Outcome]] = []
        if suspects and (culprit := self._suspects.record_crash(suspects)) is not None:
            del self._unanswered[culprit]
            message = (
                f"The engine {what_happened} on this request, in a batch and again alone. "
                "Retry it on another worker, or shorten it."
            )
            outcomes.append((culprit, RequestFailed(code, message)))
        self._send_next()
        return outcomes

    def _forget(self, key: int) -> None:
        self._unanswered.pop(key, None)
        self._sent.discard(key)
        self._started.discard(key)
        self.computed.pop(key, None)
        if self._suspects.discard(key):
            self._send_next()

    def _send_next(self) -> None:
        for key in self._suspects.isolated or self._unanswered:
            self._send(key)

    def _send(self, key: int) -> None:
        self._sent.add(key)
        self._gathered.append(Add(key, self._unanswered[key]))
        if time.monotonic() - self._flushed_at > _GATHER_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if self._gathered:
            self._process.send(*self._gathered)
            self._gathered.clear()
            self._flushed_at = time.monotonic()
