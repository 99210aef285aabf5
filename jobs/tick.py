"""One round of housekeeping. It keeps no state, and any number may run at once."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from batchmill.jobs import evaluation, files, inbox, logs, retention, schedules
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.client import Client
from batchmill.jobs.errors import BatchmillError, JobNotFound, NewerFormat, StoreUnavailable
from batchmill.jobs.results.ending import end_job, retire_job
from batchmill.jobs.state import catalog, heartbeat, lease, leftovers, transitions
from batchmill.jobs.state.job import JobState
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.jobs.webhooks import webhook

ABANDONED_SECONDS = 86_400  # a submission that has been silent for so long is swept away
_DAMAGED_SHARDS_TRIED = 8  # of one job in one tick
_PRUNING_SECONDS = 5  # so that a first pass over a large store holds up no other step for long


class Tick:
    """`give_up` asks it to skip whatever is slow. One item's failure does not stop the others."""

    def __init__(self, client: Client, give_up: Callable[[], bool] = lambda: False) -> None:
        self.client = client
        self.give_up = give_up
        self.counts: Counter[str] = Counter()
        self.troubles: list[str] = []
        self._over: list[JobProgress] = []

    def run(self) -> "Tick":
        steps = [
            self.drain_inbox,
            self.fire_schedules,
            self.requeue,
            self.end_jobs,
            self.end_evaluations,
            self.call_webhook,
            self.sweep,
            self.prune,
        ]
        for step in steps:
            if step == self.requeue or not self.give_up():
                with self.guarded():
                    step()
        return self

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except JobNotFound:
            pass  # deleted meanwhile
        except NewerFormat as error:
            logs.warning("declined", str(error))
        except BatchmillError as error:
            self._report(str(error))
        except Exception as error:  # a bug that one item provokes must cost only that item
            logs.fault("tick_fault", "A part of a tick failed.")
            self._report(f"A part of the tick failed ({type(error).__name__}).")

    def drain_inbox(self) -> None:
        if self.client.queues:
            self.counts["messages"] += inbox.drain(self.client, self.client.queues, self.give_up)

    def fire_schedules(self) -> None:
        for name in schedules.names(self.client.store):
            from batchmill.jobs.schedules.firing import fire

            with self.guarded():
                if not self.give_up():
                    self.counts["fired"] += fire(self.client, name)

    def requeue(self) -> None:
        """Make each queue as long as it has free shards, and note the jobs that are over."""
        store, queues = self.client.store, self.client.queues
        lengths: dict[str, int] = {}  # read before the store, so that no newer message is dropped
        with self.guarded():
            lengths = {name: queues.length(name) for name in queues.names()} if queues else {}
        free: Counter[str] = Counter()
        busy: defaultdict[str, set[str]] = defaultdict(set)
        for listing, touched_at in catalog.active(store):
            with self.guarded():
                if progress := self._read_or_tidy(listing, touched_at):
                    state = transitions.read_state(store, progress.job)
                    free[listing.queue] += len(progress.free(state))
                    busy[listing.queue] |= progress.holders()
                    if progress.is_over(state):
                        self._over.append(progress)
                    self._retry_damaged_shards(progress, state)
        self.counts["free_shards"] = free.total()
        if queues:
            for name in lengths.keys() | free.keys():
                queues.drop(name, lengths.get(name, 0) - free[name])
                self.counts["requeued"] += queues.wake(name, free[name] - queues.length(name))
                queues.set_busy(name, busy[name])

    def end_jobs(self) -> None:
        for progress in self._over:
            with self.guarded():
                manifest = end_job(self.client, progress, self.give_up, retire=True)
                self.counts["ended"] += manifest is not None

    def end_evaluations(self) -> None:
        for run_id in evaluation.unfinished(self.client.store):
            from batchmill.jobs.evaluation.execution.queued import finish

            with self.guarded():
                if not self.give_up():
                    self.counts["evaluated"] += finish(self.client, run_id)

    def call_webhook(self) -> None:
        client = self.client
        self.counts["webhooks"] += webhook.deliver(client.store, client.settings, self.give_up)

    def sweep(self) -> None:
        with self.guarded():
            heartbeat.sweep(self.client.store, self.client.settings.lease_seconds)
        for sweep in (dead_letters.sweep, files.sweep, leftovers.sweep):
            with self.guarded():
                sweep(self.client.store)

    def prune(self) -> None:
        """Finish any removal that was cut short, and apply BATCHMILL_KEEP when a pass is due."""
        store, keep = self.client.store, self.client.settings.keep
        if retention.has_unfinished_removals(store):
            from batchmill.jobs.retention.removal import finish_all

            self.troubles += finish_all(store)
        if keep and retention.take_turn(store, keep):
            self._apply_retention(keep)

    def _apply_retention(self, keep: float) -> None:
        """The time limit counts from the first removal, so that every tick makes progress."""
        from batchmill.jobs.retention.pruning import Pruning

        store, deadline = self.client.store, math.inf
        pruning = Pruning(
            store, keep, give_up=lambda: self.give_up() or time.monotonic() > deadline
        )
        for old in pruning:
            if not old.kept_because:
                deadline = min(deadline, time.monotonic() + _PRUNING_SECONDS)
                logs.info("pruned", f"An old {old.kind} was removed.", kind=old.kind, id=old.id)
                self.counts["pruned"] += 1
        self.troubles += pruning.troubles
        if pruning.has_given_up:
            retention.hand_over(store)

    def _report(self, trouble: str) -> None:
        if trouble not in self.troubles:
            self.troubles.append(trouble)

    def _retry_damaged_shards(self, progress: JobProgress, state: JobState) -> None:
        """Unblock the damaged shards that have been restored, and report the others."""
        shards = progress.blocked(state)
        for shard in random.sample(shards, min(len(shards), _DAMAGED_SHARDS_TRIED)):
            with self.guarded():
                lease.unblock(self.client.store, progress.job, shard)

    def _read_or_tidy(self, listing: catalog.Listing, touched_at: float) -> JobProgress | None:
        """The progress of a job that has not ended. Any other index entry is cleaned up."""
        store = self.client.store
        job = catalog.resolve(store, listing)
        if job is None:
            is_real = catalog.restore(store, listing)
            if not is_real and time.time() - touched_at > ABANDONED_SECONDS:
                catalog.discard(store, listing)
        elif not transitions.has_state(store, job):
            catalog.delete(store, job)
        elif manifest := final_manifest(store, job.id):
            retire_job(self.client, job, manifest)
        else:
            reader = ProgressReader(store, job)
            progress = reader.snapshot()
            with suppress(StoreUnavailable):
                reader.summarise()
            return progress
        return None
