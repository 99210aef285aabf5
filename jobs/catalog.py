"""Which jobs exist. Two indexes of empty objects spare everyone a scan of finished jobs."""

from collections.abc import Iterator
from typing import NamedTuple

from batchmill.jobs.errors import InputRefused, JobConflict, JobNotFound
from batchmill.jobs.job import ERRORS, MANIFEST, OUTPUT, Job, JobState, job_key, work_folder
from batchmill.jobs.options import is_name
from batchmill.jobs.store import Store

_ACTIVE = "index/active/"
_CREATED = "index/created/"
_END_OF_TIME_MS = 10**13 - 1


def newest_first(at: float) -> str:
    """A key fragment that sorts later times first."""
    return f"{_END_OF_TIME_MS - round(at * 1000):013d}"


class Listing(NamedTuple):
    """A submission's place in the indexes. It is listed before anything else of it is written."""

    queue: str
    created_at: float  # in whole milliseconds
    token: str
    id: str

    @classmethod
    def of(cls, job: Job) -> "Listing":
        return cls(job.options.queue, job.created_at, job.token, job.id)

    @property
    def active_key(self) -> str:
        return f"{_ACTIVE}{self.queue}/{round(self.created_at * 1000):013d}-{self.token}-{self.id}"

    @property
    def created_key(self) -> str:
        age = newest_first(self.created_at)  # in nested folders, so that each stays small
        return f"{_CREATED}{age[:5]}/{age[5:8]}/{age[8:]}-{self.token}-{self.id}"


def find(store: Store, job_id: str) -> Job | None:
    return Job.read(store, job_key(job_id, "job.json")) if is_name(job_id) else None


def load(store: Store, job_id: str) -> Job:
    if job := find(store, job_id):
        return job
    raise JobNotFound(job_id)


def resolve(store: Store, listing: Listing) -> Job | None:
    """The job, unless its submission is still under way, or never finished."""
    job = find(store, listing.id)
    return job if job and job.token == listing.token else None


def active(store: Store, queue: str | None = None) -> Iterator[tuple[Listing, float]]:
    """Each submission that is not yet retired, oldest first, with when it was last touched."""
    for entry in store.entries(f"{_ACTIVE}{queue}/" if queue else _ACTIVE):
        queue_name, name = entry.key.removeprefix(_ACTIVE).split("/")
        created_ms, token, job_id = name.split("-", 2)
        yield Listing(queue_name, int(created_ms) / 1000, token, job_id), entry.modified_at


def created(store: Store, after: Job | None = None) -> Iterator[tuple[str, str]]:
    """The id and token of every job, newest first."""
    for entry in store.entries(_CREATED, Listing.of(after).created_key if after else ""):
        _, token, job_id = entry.key.rpartition("/")[2].split("-", 2)
        yield job_id, token


def mark_active(store: Store, listing: Listing) -> None:
    store.put(listing.active_key, b"")


def commit(store: Store, job: Job) -> Job:
    """Make a staged job real. If its twin is there already, return that one instead."""
    listing = Listing.of(job)
    if store.get(listing.active_key) is None:
        raise InputRefused("The input stalled for so long that its first lines were swept away.")
    store.both(
        lambda: store.create(job.state_key, JobState().encode()),
        lambda: store.put(listing.created_key, b""),
    )
    while not store.create(job.key("job.json"), job.encode()):
        rival = find(store, job.id)
        if rival is None:
            continue
        if rival.token == job.token:
            break
        if store.get(rival.state_key) is None:  # its deletion was cut short
            delete(store, rival)
            continue
        discard(store, listing)
        if rival.digest != job.digest:
            raise JobConflict(
                f"The job {job.id!r} exists already, with another input or other options: "
                "choose another id, or delete it first."
            )
        return rival
    return job


def discard(store: Store, listing: Listing) -> None:
    """Remove what one submission wrote for itself."""
    store.delete_folder(work_folder(listing.id, listing.token))
    store.delete(listing.created_key)
    store.delete(listing.active_key)


def retire(store: Store, job: Job) -> None:
    """Drop a finished job's checkpoints. Its shards stay for `retry`, its leases as a fence."""
    store.delete_folder(job.work_key("records/"))
    store.delete(Listing.of(job).active_key)


def delete(store: Store, job: Job) -> None:
    """If this is cut short, `tick` finds an active job without a state, and finishes it."""
    listing = Listing.of(job)
    mark_active(store, listing)
    store.delete(job.state_key)
    if resolve(store, listing):
        for name in (MANIFEST, OUTPUT, ERRORS, "job.json"):
            store.delete(job.key(name))
    discard(store, listing)
