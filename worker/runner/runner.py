"""The runner's main loop: it has leased shards' models loaded, and decides which lines run next."""

import gc
import signal
import threading

from batchmill.jobs.errors import JobNotFound, StoreError, UnknownFormat
from batchmill.jobs.records import Line
from batchmill.jobs.state.counts import Provenance
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.runner import copying, policy, shutdown
from batchmill.worker.runner.claimer import ShardClaimer
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.runner.model_switcher import ModelSwitcher
from batchmill.worker.runner.running_lines import RunningLines
from batchmill.worker.serving.interface import ModelServer

MAX_UNSTORED_BYTES = 32 << 20  # of the records that await a checkpoint
_CHECKPOINT_BYTES = 8 << 20  # a shard with so much is checkpointed ahead of its time
_POLL_SECONDS = 0.05
_GC_THRESHOLD = 100_000  # above the objects of a full backlog, which hold no cycles to find


class Runner:
    def __init__(self, context: WorkerContext, server: ModelServer) -> None:
        gc.set_threshold(_GC_THRESHOLD)
        self._context = context
        self._server = server
        self._changed = threading.Event()
        self.claimer = ShardClaimer(context, self._changed)
        self.switcher = ModelSwitcher(context, server)
        self._running = RunningLines(server)
        self._ready: dict[LeasedShard, Provenance] = {}  # the shards whose model is loaded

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
            elif not any(leased.is_open for leased in claimer.shards):
                self._changed.wait(_POLL_SECONDS)
        if self._context.stopping:
            shutdown.hand_back_all(claimer, self._changed)
        self._forget_closed_shards()  # or the engine would go on with a cancelled job's requests
        return claimer.has_claimed

    def stop_on(self, *signals: signal.Signals) -> None:
        shutdown.stop_on(signals, self._context, self.claimer, self._changed)

    def _forget_closed_shards(self) -> None:
        closed = {leased for leased in self._ready if not leased.is_open}
        if any(leased.unanswered for leased in closed):
            self._running.requeue(closed)
        for leased in closed:
            del self._ready[leased]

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
        shards = [it for it in self._ready if it.breaker is leased.breaker and it.is_open]
        if self._running.shards().isdisjoint(shards) and self._passes_breaker(leased):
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

    def _submit(self, leased: LeasedShard, line: Line, may_share: bool = True) -> None:
        self._running.submit(leased, line, self._ready[leased], may_share)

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
            self._running.collect(_POLL_SECONDS)
        except ModelUnavailable as error:
            self.switcher.forget_model()
            for leased in self._ready:
                leased.back_off(str(error))
