"""How far a job has come, and how fast."""

import time
from contextlib import suppress
from dataclasses import dataclass

from batchmill.jobs.client import Client
from batchmill.jobs.errors import JobNotFound, UnknownFormat
from batchmill.jobs.records import UNRUN
from batchmill.jobs.results.waiting import read_status
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import Manifest, TokenUsage

_KINDS = {"/v1/embeddings": "embeddings", "/v1/rerank": "reranking", "/v1/score": "scores"}


@dataclass(frozen=True)
class JobStats:
    """A job with its speeds, which are averages since a worker first took it.

    They leave out what took no time: a retry's kept results, and answers that were copied.
    """

    job: Job
    manifest: Manifest

    @classmethod
    def read(cls, client: Client, job_id: str) -> "JobStats":
        return cls(catalog.load(client.store, job_id), client.status(job_id))

    @property
    def lines_done(self) -> int:
        return self.manifest.request_counts.completed + self.manifest.request_counts.failed

    @property
    def lines_unrun(self) -> int:
        """The lines that have a record only because the job ended early."""
        return sum(self.manifest.error_counts.get(code, 0) for code in UNRUN)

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
        now, then = self.manifest, self.job.settled
        copies = now.reused + now.deduplicated - then.reused - then.deduplicated
        return self._rate(now.request_counts.completed - then.completed - copies)

    @property
    def kind(self) -> str | None:
        """What the job makes of its lines, unless that is plain text."""
        job = self.job
        if job.is_evaluation:
            return "judge" if "evaluation" in job.origin else "evaluation"
        if job.options.labels or job.options.answer_schema is not None:
            return "labels" if job.options.labels else "schema"
        return ", ".join(_KINDS[url] for url in job.endpoints if url in _KINDS) or None

    @property
    def only_reads(self) -> bool:
        """Whether it generates nothing, as with embeddings, scores and labels."""
        usage = self.manifest.usage
        return bool(self.job.options.labels) or usage.completion_tokens == 0 < usage.prompt_tokens

    @property
    def tokens_per_second(self) -> float | None:
        """Output tokens, or prompt tokens if it only reads."""

        def computed(counts: TokenUsage | Counts) -> int:
            if self.only_reads:
                return counts.prompt_tokens - counts.copied_prompt_tokens
            return counts.completion_tokens - counts.copied_completion_tokens

        return self._rate(computed(self.manifest.usage) - computed(self.job.settled))

    def _rate(self, amount: int) -> float | None:
        seconds = self.seconds
        return amount / seconds if seconds and amount > 0 else None


def unfinished(client: Client) -> list[JobStats]:
    """The jobs that have not ended, oldest first."""
    workers = client.living_workers()

    def read(listing: catalog.Listing) -> JobStats | None:
        with suppress(JobNotFound, UnknownFormat):
            job = catalog.resolve(client.store, listing)
            if job and not (manifest := read_status(client, job.id, workers)).is_finished:
                return JobStats(job, manifest)
        return None

    listings = [listing for listing, _ in catalog.active(client.store)]
    listings.sort(key=lambda listing: listing.created_at)
    return list(filter(None, client.store.map(read, listings)))
