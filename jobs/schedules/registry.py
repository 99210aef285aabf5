"""The schedules in a store. Each is one document, which changes only by conditional writes."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, JsonValue

from batchmill.jobs.errors import BatchmillError, Damaged, UnknownFormat, Unreadable, UsageError
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.options import UNLESS_NONE, JobOptions, is_name
from batchmill.jobs.schedules import FOLDER, cron, names
from batchmill.jobs.state import catalog
from batchmill.jobs.state.manifest import RequestCounts, final_manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import SECOND_FORMAT, Document

RUNS_KEPT = 20
RUNNING = "running"
_REMEDY = "Add the schedule again with --replace, or remove it."


class ScheduleNotFound(BatchmillError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no schedule {name[:140]!r} in this store.")


class Firing(BaseModel):
    """The run that a schedule started, skipped or failed to start at one due time."""

    id: str  # of its evaluation or job
    due_at: float
    missed: int = 0  # earlier due times that passed with no tick, for which it also stands
    outcome: Literal["started", "skipped", "failed"] = "started"
    reason: str | None = None


class RunStatus(NamedTuple):
    status: str  # a verdict or a job's final status; or running, skipped, failed, deleted, damaged
    is_evaluation: bool = False
    counts: RequestCounts | None = None  # of an input's job that has ended


class FiringClaim(BaseModel):
    """A firing that is decided, and not yet known to have happened."""

    firing: Firing
    holder: str
    until: float  # only saves effort: to start the same id twice is harmless
    attempts: int = 0


class Schedule(Document):
    newest_format = SECOND_FORMAT

    name: str
    token: str  # tells it from any other that has had its name
    cron: str
    timezone: str
    kind: Literal["suite", "input"]
    source: str
    suite: dict[str, JsonValue] | None = None  # as it was read, if the source is a local file
    options: JobOptions | None = None  # of an input
    copies: dict[str, dict[str, str]] = Field(default_factory=dict)  # address: file's name: key
    checksums: dict[str, str] = Field(default_factory=dict)  # of the copies, by key
    skip_if_running: bool = False
    next_at: float | None  # None while it is paused
    claim: FiringClaim | None = None
    runs: list[Firing] = Field(default_factory=list)  # newest first
    notes: Annotated[list[str] | None, UNLESS_NONE] = None  # on checkpoints that got no run

    @property
    def paused(self) -> bool:
        return self.next_at is None

    @property
    def last_started(self) -> Firing | None:
        return next((run for run in self.runs if run.outcome == "started"), None)

    @property
    def files_folder(self) -> str:
        return f"{files_folder_of(self.name)}{self.token}/"

    def record_run(self, firing: Firing) -> None:
        if all(run.id != firing.id for run in self.runs):
            self.runs = sorted([firing, *self.runs], key=lambda run: -run.due_at)
            if len(self.runs) > RUNS_KEPT:  # no number of skips may hide the run that caused them
                del self.runs[-2 if self.runs[-1] is self.last_started else -1]


def key_of(name: str) -> str:
    if not is_name(name):
        raise ScheduleNotFound(name)
    return f"{FOLDER}{name}.json"


def files_folder_of(name: str) -> str:
    return f"schedules/files/{name}/"


def read(store: Store, name: str) -> tuple[Schedule | None, str | None]:
    """The schedule and its version. A stray copy of another schedule is none."""
    try:
        schedule, version = Schedule.read_versioned(store, key_of(name))
    except Damaged as damage:
        raise Damaged(f"{damage} {_REMEDY}", damage.version) from None
    if schedule is None or schedule.name == name:
        return schedule, version
    if is_name(schedule.name) and store.get(key_of(schedule.name)):
        return None, version
    raise Damaged(f"{store.address}/{key_of(name)} has another name in it. {_REMEDY}", version)


def listing(store: Store) -> list[Schedule | Unreadable]:
    def describe(name: str) -> Schedule | Unreadable | None:
        try:
            if schedule := read(store, name)[0]:
                cron.zone(schedule.timezone)
            return schedule
        except UnknownFormat as error:
            return Unreadable.of("schedule", name, error)
        except UsageError as error:
            return Unreadable("schedule", name, f"The schedule {name!r} cannot run: {error}")

    return list(filter(None, store.map(describe, names(store))))


def load(store: Store, name: str) -> Schedule:
    return update(store, name, lambda _: None)


def update(store: Store, name: str, change: Callable[[Schedule], object]) -> Schedule:
    if schedule := Schedule.update(store, key_of(name), change):
        return schedule
    raise ScheduleNotFound(name)


def status_of(store: Store, run: Firing) -> RunStatus:
    """The store tells an evaluation from a job, as `--replace` may change a schedule's kind."""
    if run.outcome != "started":
        return RunStatus(run.outcome)
    try:
        is_active = runs.is_active(store, run.id)  # read first, as it may end meanwhile
        if report := runs.report(store, run.id):
            return RunStatus(report.outcome, is_evaluation=True)
        if is_active:
            return RunStatus(RUNNING, is_evaluation=True)
        is_there = catalog.find(store, run.id) is not None
        if manifest := final_manifest(store, run.id):
            return RunStatus(manifest.status, counts=manifest.request_counts)
    except UnknownFormat as error:
        return RunStatus(Unreadable.of("run", run.id, error).status)
    return RunStatus(RUNNING if is_there else "deleted")
