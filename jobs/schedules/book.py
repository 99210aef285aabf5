"""The schedules in a store. Each is one document, which changes only by conditional writes."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from batchmill.jobs import catalog
from batchmill.jobs.documents import Document
from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.evaluation import runs
from batchmill.jobs.manifest import final_manifest
from batchmill.jobs.options import JobOptions, is_name
from batchmill.jobs.schedules import FOLDER, names
from batchmill.jobs.store import Store

RUNS_KEPT = 20
RUNNING = "running"


class ScheduleNotFound(BatchmillError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no schedule {name[:140]!r} in this store.")


class Firing(BaseModel):
    """What became of one due time."""

    id: str  # of its evaluation or job
    due_at: float
    missed: int = 0  # earlier due times that passed with no tick, for which it also stands
    outcome: Literal["started", "skipped", "failed"] = "started"
    reason: str | None = None


class Claim(BaseModel):
    """A firing that is decided, and not yet known to have happened."""

    firing: Firing
    holder: str
    until: float  # only saves effort: to start the same id twice is harmless
    attempts: int = 0


class Schedule(Document):
    name: str
    token: str  # tells it from any other that has had its name
    cron: str
    timezone: str
    kind: Literal["suite", "input"]
    source: str
    suite: dict[str, JsonValue] | None = None  # as it was read, if the source is a local file
    options: JobOptions | None = None  # of an input
    copies: dict[str, dict[str, str]] = Field(default_factory=dict)  # address: file's name: key
    skip_if_running: bool = False
    next_at: float | None  # None while it is paused
    claim: Claim | None = None
    runs: list[Firing] = Field(default_factory=list)  # newest first

    @property
    def paused(self) -> bool:
        return self.next_at is None

    @property
    def last_started(self) -> Firing | None:
        return next((run for run in self.runs if run.outcome == "started"), None)

    @property
    def files_folder(self) -> str:
        return f"schedules/files/{self.name}/{self.token}/"

    def note(self, firing: Firing) -> None:
        if all(run.id != firing.id for run in self.runs):
            self.runs = sorted([firing, *self.runs], key=lambda run: -run.due_at)
            if len(self.runs) > RUNS_KEPT:  # no number of skips may hide the run that caused them
                del self.runs[-2 if self.runs[-1] is self.last_started else -1]


def key_of(name: str) -> str:
    if not is_name(name):
        raise ScheduleNotFound(name)
    return f"{FOLDER}{name}.json"


def every(store: Store) -> list[Schedule]:
    found = store.map(lambda name: Schedule.read(store, key_of(name)), names(store))
    return list(filter(None, found))


def load(store: Store, name: str) -> Schedule:
    return update(store, name, lambda _: None)


def update(store: Store, name: str, change: Callable[[Schedule], object]) -> Schedule:
    if schedule := Schedule.update(store, key_of(name), change):
        return schedule
    raise ScheduleNotFound(name)


def status_of(store: Store, schedule: Schedule, run: Firing) -> str:
    """One word: a verdict or a job's final status; running, skipped, failed or deleted."""
    if run.outcome != "started":
        return run.outcome
    if schedule.kind == "suite":
        is_there = runs.is_active(store, run.id)  # read first, as it may end meanwhile
        if report := runs.report(store, run.id):
            return report.outcome
    else:
        is_there = catalog.find(store, run.id) is not None
        if manifest := final_manifest(store, run.id):
            return manifest.status
    return RUNNING if is_there else "deleted"
