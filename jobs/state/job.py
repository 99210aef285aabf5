"""A job in the store: what is fixed at submission, what changes, and where each part lies."""

import datetime
import os
import time
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from batchmill.jobs.cell_counts import CellCounts
from batchmill.jobs.options import UNLESS_NONE, UNLESS_NORMAL, JobOptions, Priority
from batchmill.jobs.records import Problem
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.pins import Pin
from batchmill.jobs.store.versioned import SECOND_FORMAT, CheckedDocument, Document

OUTPUT, ERRORS, MANIFEST = "output.jsonl", "errors.jsonl", "manifest.json"
FinalStatus = Literal["completed", "failed", "expired", "cancelled"]
VIA_EVALUATION, RESULTS_LIFETIME = "evaluation", "output_expires_after"  # in `Job.origin`
REUSED_FROM = "reused_from"  # in `Job.origin`: the ids of earlier jobs, with commas between
ADAPTER_FILE = "adapter_config.json"
NO_LOCATION = ""  # of a model that no worker may load, whatever becomes of the job's state


def job_key(job_id: str, name: str) -> str:
    return f"jobs/{job_id}/{name}"


def work_folder(job_id: str, token: str) -> str:
    return job_key(job_id, f"work/{token}/")


class JobModel(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # as records show it
    location: str  # as workers load it
    revision: str | None
    quantize: str | None
    dtype: str | None
    kv_dtype: Annotated[str | None, UNLESS_NONE] = None
    base: Annotated[str | None, UNLESS_NONE] = None  # as workers load it; None: an adapter's own
    # The patterns of the server that took the job, as only a worker learns an adapter's own base.
    offered: Annotated[tuple[str, ...] | None, UNLESS_NONE] = None


class Shard(NamedTuple):
    """Requests for one model: the unit that a worker leases."""

    model: int  # an index into `Job.models`
    lines: int


class Section(NamedTuple):
    """A stretch of the input that is sorted, and put back in order, on its own."""

    shard_count: int
    settled_lines: int  # those that got their record at submission, and so are in no shard


class Ending(BaseModel):
    """How a job ends. Fixed once, so that whoever assembles the files writes the same bytes."""

    status: FinalStatus
    decided_at: float
    tally: Counts  # of every line, the unrun ones included
    unfinished: dict[int, list[str]]  # the checkpoints of each shard that has unrun lines
    unrun: dict[int, Problem]  # what those lines get, by model


class JobState(Document):
    """What changes about a job. Only `transitions` writes it."""

    started_at: float | None = None
    cancelled_at: float | None = None
    pins: dict[int, str] = Field(default_factory=dict)  # the revision of each model
    halted: dict[int, Problem] = Field(default_factory=dict)  # why a model runs no more lines
    ending: Ending | None = None
    damage: str | None = None  # why the files cannot be assembled
    assembler: str | None = None
    assembler_until: float = 0
    is_rebuilt: bool = False  # it replaces a damaged one, and may lack a cancellation
    is_announced: bool = False  # set only if the job could not be retired after its webhook


class Job(CheckedDocument):
    """A job's definition. The submission takes effect when this is stored as job.json.

    Staging builds it up in memory. Once it is stored only `run` rewrites it, to resume the job with
    new labels, a new priority or a new expiry.
    """

    newest_format = SECOND_FORMAT

    id: str
    token: str  # tells this submission from any other under the same id
    digest: str  # of the input, the options and the models
    created_at: float
    expires_at: float | None
    date: datetime.date
    options: JobOptions
    # This is kept out of `options`, where it would stop the first release from running the job.
    priority: Annotated[Priority, UNLESS_NORMAL] = "normal"
    origin: dict[str, str]  # labels from its way in; the properties below give them meaning
    endpoints: list[str]
    models: list[JobModel]
    sections: list[Section]
    shards: list[Shard]
    total: int
    settled: Counts  # of the records made at submission: invalid lines, and what a retry keeps
    checksums: dict[str, str] = Field(default_factory=dict)  # by key within the work folder
    # The models that were halted before it began. A rebuilt state must not let them run.
    barred: dict[int, Problem] = Field(default_factory=dict)
    cells: CellCounts = Field(default_factory=CellCounts, exclude_if=lambda counts: not counts)
    is_stand_in: bool = False  # salvaged from the shards of a job whose job.json was lost

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        lines = sum(shard.lines for shard in self.shards)
        lines += sum(section.settled_lines for section in self.sections)
        shards = sum(section.shard_count for section in self.sections)
        has_models = all(0 <= shard.model < len(self.models) for shard in self.shards)
        if (lines, shards) != (self.total, len(self.shards)) or not has_models:
            raise ValueError("its tables do not agree")
        return self

    def choose_format(self) -> None:
        """An adapter on a hub or in S3 is not seen here. Earlier workers refuse to load one."""
        folders = (model.location for model in self.models if model.location.startswith("/"))
        has_adapter = any(os.path.isfile(f"{folder}/{ADAPTER_FILE}") for folder in folders)  # noqa: PTH113
        has_base = any(model.base or Pin.parse(model.revision or "").base for model in self.models)
        if has_adapter or has_base or self.options.needs_second_format:
            self.format = SECOND_FORMAT

    @property
    def is_evaluation(self) -> bool:
        return self.origin.get("via") == VIA_EVALUATION

    @property
    def is_retry(self) -> bool:
        return "retry_of" in self.origin

    @property
    def results_lifetime(self) -> int | None:
        """The seconds for which the HTTP API keeps the result files, if it was given a limit."""
        seconds = self.origin.get(RESULTS_LIFETIME, "")
        return int(seconds) if seconds.isdecimal() else None

    def key(self, name: str) -> str:
        return job_key(self.id, name)

    def work_key(self, name: str) -> str:
        return work_folder(self.id, self.token) + name

    def shard_key(self, shard: int) -> str:
        return self.work_key(f"shards/{shard:08d}")

    def lease_key(self, shard: int) -> str:
        return self.work_key(f"leases/{shard:08d}")

    def checkpoint_key(self, shard: int, name: str) -> str:
        return self.work_key(f"records/{shard:08d}-{name}")

    def settled_key(self, section: int) -> str:
        return self.work_key(f"records/intake-{section:06d}")

    def line_list_key(self, section: int) -> str:
        return self.work_key(f"lines/{section:06d}")

    def kept_key(self, section: int) -> str:
        return self.work_key(f"kept/{section:06d}")

    def candidates_key(self, shard: int) -> str:
        return self.work_key(f"records/candidates-{shard:08d}")

    @property
    def repeats_key(self) -> str:
        return self.work_key("records/repeats")

    def note_checksum(self, key: str, checksum: str) -> None:
        self.checksums[key.removeprefix(self.work_key(""))] = checksum

    def checksum_of(self, key: str) -> str | None:
        """The checksum of one of the job's objects. Jobs of the first release have none."""
        return self.checksums.get(key.removeprefix(self.work_key("")))

    @property
    def state_key(self) -> str:
        return self.work_key("state.json")

    def locations(self, state: JobState, model: int) -> list[str]:
        """Where a model is, and its base once that is known."""
        own = self.models[model]
        base = Pin.parse(state.pins.get(model) or own.revision or "").base or own.base
        return [own.location, base] if base else [own.location]

    def has_expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at

    def why_not_run(self, state: JobState, model: int) -> Problem | None:
        """The failure for a model's remaining lines, or None if they are still to run."""
        if model in state.halted:
            return state.halted[model]
        advice = "before this line ran. Use `batchmill retry` to run it."
        if state.cancelled_at is not None:
            return Problem("batch_cancelled", f"The job was cancelled {advice}")
        if self.has_expired():
            return Problem("batch_expired", f"The job expired {advice}")
        return None
