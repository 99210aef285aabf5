"""The runner's main loop: lines from held shards go to the model, and answers come back."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple

import orjson

from batchmill.jobs import logs
from batchmill.jobs.endpoints import ENDPOINTS, parse_request
from batchmill.jobs.errors import JobNotFound, StoreError, UnknownFormat
from batchmill.jobs.records import Line, Problem, request_id
from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.jobs.state.counts import Provenance
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.runner.backpressure import Backpressure
from batchmill.worker.runner.claimer import ShardClaimer
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.health import SAMPLE_LINES
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.runner.loading import Loader, halt, has_results, put_off
from batchmill.worker.runner.narrowing import Narrowing, needs_narrowing
from batchmill.worker.serving.interface import ModelServer

_HAND_BACK_SECONDS = 6  # how long a stopping runner waits for the store
_EXIT_SECONDS = 8.5
_POLL_SECONDS = 0.05
_FIRST_APPETITE = 512
# In a fleet, a little over one full batch: more would keep shards from other workers and jobs.
_FLEET_APPETITE = 0.6
_KEEP_MODEL_LOADS = 5  # a model stays for this many times as long as it took to load


class _Flight(NamedTuple):
    leased: LeasedShard
    line: Line
    origin: Provenance
    wants_json: bool


class Runner:
    def __init__(self, context: WorkerContext, server: ModelServer) -> None:
        self._context = context
        self._server = server
        self._changed = threading.Event()
        self.claimer = ShardClaimer(context, self._changed)
        self.loader = Loader(context, server)
        self._keys = count()
        self._flights: dict[int, _Flight] = {}
        self._ready: dict[LeasedShard, Provenance] = {}  # the holdings whose model is loaded
        self._narrowing: Narrowing | None = None
        self._backpressure = Backpressure()
        self._was_hungry = False
        if context.alone:  # nobody else could use the shards, so read them while the model loads
            self.claimer.appetite = _FIRST_APPETITE

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def drain(self) -> bool:
        """Work until no shard can be had, or the shift stops. Returns whether there was any."""
        claimer = self.claimer
        claimer.start()
        while not self._context.stopping and (claimer.is_searching or claimer.leased_shards):
            self._changed.clear()
            self._forget_closed()
            self._prepare_models()
            self._feed()
            if self._backpressure.must_wait(claimer.leased_shards):
                self._changed.wait(_POLL_SECONDS)
            elif self._flights:
                self._collect()
            elif not any(leased.is_open for leased in claimer.leased_shards):
                self._changed.wait(_POLL_SECONDS)
        if self._context.stopping:
            self.hand_back_all()
        return claimer.has_worked

    def stop_on(self, *signals: signal.Signals) -> None:
        """Have these stop the runner, and end the process in time whatever hangs."""

        def watch() -> None:
            while not self._context.stopping:
                time.sleep(0.2)
            deadline = time.monotonic() + _EXIT_SECONDS
            self.hand_back_all()  # the main thread may be stuck in a call
            time.sleep(max(deadline - time.monotonic(), 0))
            os._exit(0)

        for number in signals:
            signal.signal(number, lambda *_: setattr(self._context, "stopping", True))
        threading.Thread(target=watch, daemon=True).start()

    def hand_back_all(self) -> None:
        self.claimer.nudge()
        deadline = time.monotonic() + _HAND_BACK_SECONDS
        while (
            self.claimer.is_searching or self.claimer.leased_shards
        ) and time.monotonic() < deadline:
            self._changed.clear()
            for leased in self.claimer.leased_shards:
                leased.hand_back()
            self._changed.wait(_POLL_SECONDS)

    def _forget_closed(self) -> None:
        closed = {leased for leased in self._ready if not leased.is_open}
        if any(leased.unanswered for leased in closed):
            self._recall(closed)
        for leased in closed:
            del self._ready[leased]

    def _recall(self, leased_shards: Iterable[LeasedShard]) -> None:
        """Take their requests out of the engine, to be fed again if they are still wanted."""
        wanted = set(leased_shards)
        for key, flight in reversed(list(self._flights.items())):
            if flight.leased in wanted:
                self._server.cancel(key)
                del self._flights[key]
                flight.leased.unfed.appendleft(flight.line)

    def _prepare_models(self) -> None:
        """In the order of claiming. Another model waits until this one's shards have ended."""
        for leased in self.claimer.leased_shards:
            if leased in self._ready or not leased.is_open:
                continue
            loaded = self.loader.loaded
            origin = self.loader.prepare(leased, may_switch=not self._ready)
            if self.loader.loaded is not loaded:
                stay = _KEEP_MODEL_LOADS * self.loader.load_seconds
                self.claimer.keep_model_until = time.monotonic() + stay
            if origin:
                self._ready[leased] = origin

    def _feed(self) -> None:
        if not self._ready:
            return
        capacity = self._server.room() + len(self._flights)
        self.claimer.appetite = (
            capacity if self._context.alone else round(capacity * _FLEET_APPETITE)
        )
        # The shortest first, so that a shard that is nearly fed ends soon.
        for leased in sorted(self._ready, key=lambda leased: len(leased.unfed)):
            if not leased.unfed or not leased.is_open:
                continue
            if needs_narrowing(leased.history):
                if len(self._ready) == 1 and not self._flights:
                    self._feed_group(leased)
            elif leased.health.is_on_trial:
                self._feed_sample(leased)
            else:
                job = leased.job.token
                while leased.unfed and self._server.room(job) and not self._is_interrupted(leased):
                    self._submit(leased, leased.unfed.popleft())
        self._mind_appetite()

    def _is_interrupted(self, leased: LeasedShard) -> bool:
        return self._context.stopping or not leased.is_open or leased.health.is_on_trial

    def _feed_group(self, leased: LeasedShard) -> None:
        if leased.health.is_on_trial and self._condemn(leased):
            return
        if self._narrowing is None or self._narrowing.leased is not leased:
            self._narrowing = Narrowing(leased)
        lines, strikes = self._narrowing.next_group()
        suspects = [line.number for line in lines]
        saved = leased.save(narrowing=True, suspects=suspects, strikes=strikes)
        while not saved.wait(_POLL_SECONDS):
            if self._context.stopping or not leased.is_open:
                return
        for line in lines:
            leased.unfed.remove(line)
            self._submit(leased, line)

    def _feed_sample(self, leased: LeasedShard) -> None:
        peers = [it for it in self._ready if it.health is leased.health and it.is_open]
        if any(flight.leased in peers for flight in self._flights.values()):
            return
        if self._condemn(leased):
            return
        waiting = [(peer, line) for peer in peers for line in peer.unfed]
        step = max(len(waiting) // SAMPLE_LINES, 1)
        for peer, line in waiting[::-step][:SAMPLE_LINES]:
            peer.unfed.remove(line)
            self._submit(peer, line)

    def _condemn(self, leased: LeasedShard) -> bool:
        """Halt a model that has failed its trial, unless it has results from elsewhere."""
        if not leased.handle.is_running(leased.model_index):
            leased.hand_back()
        elif diagnosis := leased.health.diagnosis():
            try:
                if has_results(leased):
                    leased.health.is_proven = True
                else:
                    halt(leased, diagnosis)
            except (StoreError, JobNotFound, UnknownFormat) as error:
                leased.hand_back(str(error))
        return not leased.is_open

    def _submit(self, leased: LeasedShard, line: Line) -> None:
        try:
            request = parse_request(line.url, line.body)
        except InvalidRequest as error:
            leased.fail(line, error.problem)
            return
        key, job = next(self._keys), leased.job
        self._flights[key] = _Flight(leased, line, self._ready[leased], request.wants_json)
        try:
            self._server.submit(key, request, line.seed(job.options.seed), job.date, job.token)
        except Exception as error:  # a bug that one request provokes must cost only that request
            logs.fault("request_fault", "A request could not be started.", **leased.ids)
            self._server.cancel(key)
            message = f"The worker could not start this request ({type(error).__name__})."
            self._fail(self._flights.pop(key), Problem("engine_crashed", message))

    def _collect(self) -> None:
        try:
            answers = self._server.poll(_POLL_SECONDS)
        except ModelUnavailable as error:
            self._flights.clear()
            self.loader.loaded = None
            for leased in self._ready:
                put_off(leased, str(error))
            return
        for key, outcome in answers:
            if flight := self._flights.pop(key, None):
                if isinstance(outcome, RequestFailed):
                    self._fail(flight, Problem(outcome.code, outcome.message, outcome.param))
                else:
                    self._succeed(flight, outcome)

    def _succeed(self, flight: _Flight, answer: dict[str, Any]) -> None:
        leased, line, origin, is_json = flight
        prefix = ENDPOINTS[line.url].id_prefix
        body = {
            "id": prefix + request_id(leased.job.token, line).removeprefix("req_"),
            "created": int(time.time()),
            "model": origin.model,
            "system_fingerprint": origin.system_fingerprint,
            **answer,
        }
        leased.health.is_proven = True
        try:
            leased.succeed(line, body, origin, is_json)
        except orjson.JSONEncodeError:
            logs.fault("request_fault", "An answer could not be recorded.", **leased.ids)
            leased.fail(line, Problem("engine_crashed", "The answer cannot be written as JSON."))

    def _fail(self, flight: _Flight, problem: Problem) -> None:
        health = flight.leased.health
        was_on_trial = health.is_on_trial
        health.note_failure(problem)
        flight.leased.fail(flight.line, problem)
        if health.is_on_trial and not was_on_trial:
            self._recall(leased for leased in self._ready if leased.health is health)

    def _mind_appetite(self) -> None:
        """Wake the scout as the backlog falls below the appetite, but not again while it stays."""
        is_hungry = self.claimer.is_hungry()
        if is_hungry and not self._was_hungry:
            self.claimer.nudge()
        self._was_hungry = is_hungry
