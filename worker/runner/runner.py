"""The runner's main loop: lines from leased shards go to the model, and answers come back."""

import gc
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

import orjson

from batchmill.jobs import logs
from batchmill.jobs.endpoints import ENDPOINTS, parse_request
from batchmill.jobs.errors import JobNotFound, StoreError, UnknownFormat
from batchmill.jobs.records import Line, Problem, answer_id
from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.jobs.state.counts import Provenance
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.runner import copying, policy
from batchmill.worker.runner.claimer import ShardClaimer
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.runner.model_switcher import ModelSwitcher
from batchmill.worker.runner.pace_meter import SAMPLE_SECONDS, PaceMeter
from batchmill.worker.serving.interface import ModelServer, Progress

MAX_UNSTORED_BYTES = 32 << 20  # of the records that await a checkpoint
_CHECKPOINT_BYTES = 8 << 20  # a shard with so much is checkpointed ahead of its time
_HAND_BACK_SECONDS = 6  # how long a stopping runner waits for the store
_EXIT_SECONDS = 8.5
_POLL_SECONDS = 0.05
_GC_THRESHOLD = 100_000  # above the objects of a full backlog, which hold no cycles to find


class _RunningLine(NamedTuple):
    leased: LeasedShard
    line: Line
    provenance: Provenance
    wants_json: bool
    shared: copying.SharedKey | None  # if identical lines may wait for its answer


class Runner:
    def __init__(self, context: WorkerContext, server: ModelServer) -> None:
        gc.set_threshold(_GC_THRESHOLD)
        self._context = context
        self._server = server
        self._changed = threading.Event()
        self.claimer = ShardClaimer(context, self._changed)
        self.switcher = ModelSwitcher(context, server)
        self._keys = count()
        self._duplicates = copying.Duplicates()
        self._running: dict[int, _RunningLine] = {}
        self._ready: dict[LeasedShard, Provenance] = {}  # the shards whose model is loaded
        self._sampled_at = 0.0

    @property
    def in_flight(self) -> int:
        return len(self._running)

    def drain(self) -> bool:
        """Work until no shard can be claimed, or the worker stops. Returns whether any could."""
        claimer = self.claimer
        claimer.start()
        while claimer.is_busy and not self._context.stopping:
            self._changed.clear()
            self._forget_closed_shards()
            self._prepare_models()
            self._feed()
            copying.record_copies(claimer.shards, MAX_UNSTORED_BYTES)
            if self._apply_backpressure():
                self._changed.wait(_POLL_SECONDS)
            elif self._running:
                self._collect()
                self._sample_pace()
            elif not any(leased.is_open for leased in claimer.shards):
                self._changed.wait(_POLL_SECONDS)
        if self._context.stopping:
            self._hand_back_all()
        self._forget_closed_shards()  # or the engine would go on with a cancelled job's requests
        return claimer.has_claimed

    def stop_on(self, *signals: signal.Signals) -> None:
        """Have these signals stop the runner, and end the process in time whatever hangs."""

        def watchdog() -> None:
            while not self._context.stopping:
                time.sleep(0.2)
            deadline = time.monotonic() + _EXIT_SECONDS
            self._hand_back_all()  # the main thread may be stuck in a call
            time.sleep(max(deadline - time.monotonic(), 0))
            os._exit(0)  # no other call ends a process from a thread that is not the main one

        for number in signals:
            signal.signal(number, lambda *_: self._context.stop())
        threading.Thread(target=watchdog, daemon=True).start()

    def _hand_back_all(self) -> None:
        self.claimer.wake()
        deadline = time.monotonic() + _HAND_BACK_SECONDS
        while self.claimer.is_busy and time.monotonic() < deadline:
            self._changed.clear()
            for leased in self.claimer.shards:
                leased.hand_back()
            self._changed.wait(_POLL_SECONDS)

    def _forget_closed_shards(self) -> None:
        closed = {leased for leased in self._ready if not leased.is_open}
        if any(leased.unanswered for leased in closed):
            self._requeue(closed)
        for leased in closed:
            del self._ready[leased]

    def _requeue(self, shards: Collection[LeasedShard]) -> None:
        """Cancel these shards' requests in the engine, and make their lines pending again."""
        for key, running in reversed(list(self._running.items())):
            if running.leased in shards:
                self._server.cancel(key)
                del self._running[key]
                if running.shared:
                    self._duplicates.release(running.shared)
                running.leased.pending.appendleft(running.line)

    def _prepare_models(self) -> None:
        """A shard of another model waits until the loaded model's shards have ended."""
        is_switching = False
        for leased in self.claimer.shards:
            # Only a small job overtakes a waiting shard: a large one could hold it up for hours.
            may_start = leased.handle.is_small or not is_switching
            if leased not in self._ready:
                leased.awaited = "switch" if self._ready else "load"
            if may_start and leased.is_open and leased not in self._ready:
                loaded = self.switcher.loaded
                if provenance := self.switcher.prepare(leased, may_switch=not self._ready):
                    self._ready[leased] = provenance
                    copying.take_candidates(leased, provenance, self._server)
                elif leased.is_open:
                    is_switching = True
                if self.switcher.loaded is not loaded:
                    self.claimer.note_load(self.switcher.load_seconds, leased)

    def _feed(self) -> None:
        if not self._ready:
            return
        capacity = self._server.room() + len(self._running)
        self.claimer.prefetch(round(capacity * self._context.mode.prefetch))
        # The shortest goes first, so that a shard that is nearly fed ends soon.
        for leased in sorted(self._ready, key=lambda leased: len(leased.pending)):
            if not leased.pending or not leased.is_open:
                continue
            if policy.needs_isolation(leased.claimed):
                self._feed_isolated(leased)
            elif policy.is_half_open(leased.breaker.faults):
                self._feed_probes(leased)
            else:
                while leased.pending and self._may_submit(leased):
                    self._submit(leased, leased.pending.popleft())

    def _may_submit(self, leased: LeasedShard) -> bool:
        if self._context.stopping or policy.is_half_open(leased.breaker.faults):
            return False
        return leased.is_open and self._server.room(leased.job.token, leased.handle.weight) > 0

    def _feed_isolated(self, leased: LeasedShard) -> None:
        """Run one group of lines with the engine to itself, once the lease names them."""
        if len(self._ready) > 1 or self._running or not self._passes_breaker(leased):
            return
        if policy.is_poison_line(leased.claimed, leased.pending[0]):
            leased.fail(leased.pending.popleft(), policy.POISON_LINE)
            return
        group = policy.next_group(leased.claimed, leased.pending)
        numbers, strikes = [line.number for line in group], policy.strikes(leased.claimed, group[0])
        stored = leased.checkpoint(lambda lease: lease.name_suspects(numbers, strikes))
        while leased.is_open and not self._context.stopping:
            if stored.wait(_POLL_SECONDS) and leased.is_open:
                for _ in group:
                    self._submit(leased, leased.pending.popleft())
                return

    def _feed_probes(self, leased: LeasedShard) -> None:
        shards = [other for other in self._shards_of_model(leased) if other.is_open]
        is_probing = any(running.leased in shards for running in self._running.values())
        if not is_probing and self._passes_breaker(leased):
            pending = [(shard, line) for shard in shards for line in shard.pending]
            for shard, line in (pending[n] for n in policy.probe_positions(len(pending))):
                shard.pending.remove(line)
                self._submit(shard, line, may_share=False)

    def _passes_breaker(self, leased: LeasedShard) -> bool:
        """Halt the model if its probes have failed. Returns whether the shard goes on."""
        faults = leased.breaker.faults
        if policy.is_half_open(faults) and not leased.handle.is_running(leased.model_index):
            leased.hand_back()
        elif diagnosis := policy.diagnose(faults):
            try:
                if leased.model_has_results():
                    leased.breaker.record_success()
                else:
                    leased.halt_model(diagnosis)
            except (StoreError, JobNotFound, UnknownFormat) as error:
                leased.hand_back(str(error))
        return leased.is_open

    def _shards_of_model(self, leased: LeasedShard) -> list[LeasedShard]:
        return [other for other in self._ready if other.breaker is leased.breaker]

    def _submit(self, leased: LeasedShard, line: Line, may_share: bool = True) -> None:
        try:
            request = parse_request(line.url, line.body)
        except InvalidRequest as error:
            leased.fail(line, error.problem)
            return
        shared = self._duplicates.key_of(leased, line, request) if may_share else None
        if shared and self._duplicates.follow(shared, leased, line, request.wants_json):
            return
        key, job = next(self._keys), leased.job
        provenance = self._ready[leased]
        # A suite states its own settings, so that every model is scored alike.
        if (notice := self._server.notice(request)) and not job.is_evaluation:
            provenance = provenance.model_copy(update={"warnings": [*provenance.warnings, notice]})
        self._running[key] = _RunningLine(leased, line, provenance, request.wants_json, shared)
        try:
            seed = line.seed(job.options.seed)
            self._server.submit(key, request, seed, job.date, job.token, leased.handle.weight)
        except Exception as error:  # a bug that one request provokes must cost only that request
            logs.fault("request_fault", "A request could not be started.", **leased.ids)
            self._server.cancel(key)
            message = f"The worker could not start this request ({type(error).__name__})."
            self._fail(self._running.pop(key), Problem("engine_crashed", message))

    def _apply_backpressure(self) -> bool:
        """Checkpoint the shards that hold much. Returns whether to take no answers for now."""
        shards = [leased for leased in self.claimer.shards if not leased.has_ended]
        is_full = sum(leased.unstored_bytes for leased in shards) > MAX_UNSTORED_BYTES
        limit = 0 if is_full else _CHECKPOINT_BYTES
        for leased in shards:
            if leased.unstored_bytes > limit and not leased.is_checkpointing():
                leased.checkpoint()
        return is_full

    def _collect(self) -> None:
        try:
            answers = self._server.poll(_POLL_SECONDS)
        except ModelUnavailable as error:
            for shared in filter(None, (running.shared for running in self._running.values())):
                self._duplicates.release(shared)
            self._running.clear()
            self.switcher.forget_model()
            for leased in self._ready:
                leased.back_off(str(error))
            return
        for key, outcome in answers:
            if running := self._running.pop(key, None):
                if isinstance(outcome, RequestFailed):
                    self._fail(running, Problem(outcome.code, outcome.message, outcome.param))
                else:
                    self._succeed(running, outcome)

    def _sample_pace(self) -> None:
        if time.monotonic() - self._sampled_at < SAMPLE_SECONDS:
            return
        self._sampled_at = time.monotonic()
        jobs: dict[PaceMeter, defaultdict[int, dict[int, Progress]]]
        jobs = {leased.handle.meter: defaultdict(dict) for leased in self._ready}
        for key, progress in self._server.progress().items():
            if running := self._running.get(key):
                leased = running.leased
                jobs[leased.handle.meter][leased.shard][running.line.number] = progress
        for meter, shards in jobs.items():
            meter.sample(shards)

    def _succeed(self, running: _RunningLine, answer: dict[str, Any]) -> None:
        leased, line, provenance, is_json, shared = running
        endpoint = ENDPOINTS[line.url]
        body = {
            "id": answer_id(endpoint.id_prefix, leased.job.token, line),
            endpoint.created_field: int(time.time()),
            "model": provenance.model,
            "system_fingerprint": provenance.system_fingerprint,
            **answer,
        }
        leased.breaker.record_success()
        try:
            text = leased.succeed(line, body, provenance, is_json)
        except orjson.JSONEncodeError:
            logs.fault("request_fault", "An answer could not be recorded.", **leased.ids)
            self._fail(running, Problem("engine_crashed", "The answer cannot be written as JSON."))
        else:
            if shared:
                self._duplicates.share(shared, text, provenance, is_json)

    def _fail(self, running: _RunningLine, problem: Problem) -> None:
        leased, breaker = running.leased, running.leased.breaker
        was_half_open = policy.is_half_open(breaker.faults)
        breaker.record_failure(problem)
        leased.fail(running.line, problem)
        if running.shared:
            self._duplicates.fail(running.shared)
        if policy.is_half_open(breaker.faults) and not was_half_open:
            self._requeue(self._shards_of_model(leased))
