"""How fast a job goes, and when it will end."""

import time
from contextlib import suppress
from dataclasses import dataclass

from batchmill.jobs.client import Client
from batchmill.jobs.errors import JobNotFound, UnknownFormat
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import Manifest

_UNRUN = ("batch_cancelled", "batch_expired", "batch_aborted")


@dataclass(frozen=True)
class Progress:
    """Speeds are averages since a worker first took the job.

    They leave out the records that it was born with: refused lines, and a retry's kept results.
    """

    job: Job
    manifest: Manifest

    @classmethod
    def read(cls, client: Client, job_id: str) -> "Progress":
        return cls(catalog.load(client.store, job_id), client.status(job_id))

    @property
    def lines_done(self) -> int:
        return self.manifest.request_counts.completed + self.manifest.request_counts.failed

    @property
    def lines_unrun(self) -> int:
        """Those that have a record only because the job ended early."""
        return sum(self.manifest.error_counts.get(code, 0) for code in _UNRUN)

    @property
    def lines_left(self) -> int:
        return self.job.total - self.lines_done

    @property
    def seconds(self) -> float | None:
        timing = self.manifest.timing
        if timing.started_at is None:
            return None
        return max((timing.finalizing_at or time.time()) - timing.started_at, 0.001)

    @property
    def answers_per_second(self) -> float | None:
        return self._rate(self.manifest.request_counts.completed - self.job.settled.completed)

    @property
    def tokens_per_second(self) -> float | None:
        tokens = self.manifest.usage.completion_tokens - self.job.settled.completion_tokens
        return self._rate(tokens)

    @property
    def seconds_left(self) -> float | None:
        rate = self._rate(self.lines_done - self.job.settled.lines)
        is_moving = self.manifest.status == "in_progress" and not self.manifest.waiting_reason
        return self.lines_left / rate if rate and is_moving else None

    def _rate(self, amount: int) -> float | None:
        seconds = self.seconds
        return amount / seconds if seconds and amount > 0 else None


def unfinished(client: Client) -> list[Progress]:
    """Oldest first."""

    def read(listing: catalog.Listing) -> Progress | None:
        with suppress(JobNotFound, UnknownFormat):
            if job := catalog.resolve(client.store, listing):
                return Progress(job, client.status(job.id))
        return None

    listings = sorted((it for it, _ in catalog.active(client.store)), key=lambda it: it.created_at)
    return [it for it in client.store.map(read, listings) if it and not it.manifest.is_finished]
