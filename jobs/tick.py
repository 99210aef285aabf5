"""One round of housekeeping. It keeps no state, and any number may run at once."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from batchmill.jobs import evaluation, files, inbox, logs, schedules
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.client import Client
from batchmill.jobs.errors import (
    BatchmillError,
    JobNotFound,
    NewerFormat,
    StoreError,
    StoreUnavailable,
)
from batchmill.jobs.results import lifecycle
from batchmill.jobs.state import catalog, heartbeat, leftovers
from batchmill.jobs.state.job import Job, JobState
from batchmill.jobs.state.lease import unblock
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.jobs.webhooks import webhook

ABANDONED_SECONDS = 86_400  # a submission that has been silent for so long is swept away
_DAMAGED_SHARDS_TRIED = 8  # of one job in one tick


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
            self._note(str(error))
        except Exception as error:  # a bug that one item provokes must cost only that item
            logs.fault("tick_fault", "A part of a tick failed.")
            self._note(f"A part of the tick failed ({type(error).__name__}).")

    def drain_inbox(self) -> None:
        if self.client.queues:
            self.counts["messages"] += inbox.drain(self.client, self.client.queues, self.give_up)

    def fire_schedules(self) -> None:
        for name in schedules.names(self.client.store):
            from batchmill.jobs.schedules.firing import fire

            with self.guarded():
                self.counts["fired"] += not self.give_up() and fire(self.client, name)

    def requeue(self) -> None:
        """Make each queue as long as it has free shards, and note the jobs that are over."""
        store, queues = self.client.store, self.client.queues
        lengths: dict[str, int] = {}  # from before the survey, so that no newer message is dropped
        with self.guarded():
            lengths = {name: queues.length(name) for name in queues.names()} if queues else {}
        free: Counter[str] = Counter()
        busy: defaultdict[str, set[str]] = defaultdict(set)
        for listing, touched_at in catalog.active(store):
            with self.guarded():
                if snapshot := self._survey(listing, touched_at):
                    state = snapshot.job.read_state(store)
                    free[listing.queue] += len(snapshot.free(state))
                    busy[listing.queue] |= snapshot.holders()
                    if snapshot.is_over(state):
                        self._over.append(snapshot)
                    self._retry_damaged_shards(snapshot, state)
        self.counts["free_shards"] = free.total()
        if queues:
            for name in lengths.keys() | free.keys():
                queues.drop(name, lengths.get(name, 0) - free[name])
                self.counts["requeued"] += queues.wake(name, free[name] - queues.length(name))
                queues.set_busy(name, busy[name])

    def end_jobs(self) -> None:
        for snapshot in self._over:
            with self.guarded():
                self.counts["ended"] += conclude(self.client, snapshot, self.give_up)

    def end_evaluations(self) -> None:
        for run_id in evaluation.unfinished(self.client.store):
            from batchmill.jobs.evaluation.execution.queued import finish

            with self.guarded():
                self.counts["evaluated"] += not self.give_up() and finish(self.client, run_id)

    def call_webhook(self) -> None:
        self.counts["webhooks"] += webhook.deliver(
            self.client.store, self.client.settings, self.give_up
        )

    def sweep(self) -> None:
        with self.guarded():
            heartbeat.sweep(self.client.store, self.client.settings.lease_seconds)
        for sweep in (dead_letters.sweep, files.sweep, leftovers.sweep):
            with self.guarded():
                sweep(self.client.store)

    def _note(self, trouble: str) -> None:
        if trouble not in self.troubles:
            self.troubles.append(trouble)

    def _retry_damaged_shards(self, snapshot: JobProgress, state: JobState) -> None:
        """Free those that have been restored. The others are troubles."""
        shards = list(snapshot.blocked(state))
        for shard in random.sample(shards, min(len(shards), _DAMAGED_SHARDS_TRIED)):
            with self.guarded():
                unblock(self.client.store, snapshot.job, shard)

    def _survey(self, listing: catalog.Listing, touched_at: float) -> JobProgress | None:
        """Of a job that has not ended. Anything else in the index is tidied away."""
        store = self.client.store
        job = catalog.resolve(store, listing)
        if job is None:
            is_real = catalog.restore(store, listing)
            if not is_real and time.time() - touched_at > ABANDONED_SECONDS:
                catalog.discard(store, listing)
        elif store.get(job.state_key) is None:
            catalog.delete(store, job)
        elif manifest := final_manifest(store, job.id):
            _retire(self.client, job, manifest)
        else:
            progress_reader = ProgressReader(store, job)
            snapshot = progress_reader.snapshot()
            with suppress(StoreUnavailable):
                progress_reader.summarise()
            return snapshot
        return None


def conclude(client: Client, snapshot: JobProgress, give_up: Callable[[], bool]) -> bool:
    """Assemble and retire a job, if it is over and nobody else is at it."""
    manifest = lifecycle.end_if_over(client, snapshot, give_up)
    if manifest:
        _retire(client, snapshot.job, manifest)
    return manifest is not None


def _retire(client: Client, job: Job, manifest: Manifest) -> None:
    facts = manifest.model_dump(mode="json", include={"id", "status", "request_counts", "metadata"})
    kind = f"batch.{manifest.status}"
    store, settings = client.store, client.settings
    is_evaluation = job.origin.get("via") == evaluation.VIA  # its verdict speaks for it
    if settings.webhook_url and not is_evaluation and not job.read_state(store).is_announced:
        webhook.announce(store, settings, f"evt_{job.token}", kind, facts)
    try:
        catalog.retire(store, job)
    except StoreError:
        if settings.webhook_url:
            job.update_state(store, lambda state: setattr(state, "is_announced", True))
        raise
    counts = facts["request_counts"]
    logs.info("job_ended", "A job has ended.", job=job.id, status=manifest.status, **counts)
