"""Creates, finds and deletes jobs. Two indexes of empty objects avoid scans of finished jobs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

from batchmill.jobs import errors
from batchmill.jobs.options import is_name
from batchmill.jobs.state import leftovers, shard_files, transitions
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Job, job_key, work_folder
from batchmill.jobs.store import Store

_ACTIVE = "index/active/"
_CREATED = "index/created/"
_SUBMISSION = r"-([0-9a-f]{12})-([\w.-]+)"  # a token and an id
_ACTIVE_KEY = re.compile(rf"{_ACTIVE}([^/]+)/([0-9]{{13}}){_SUBMISSION}")
_CREATED_KEY = re.compile(rf"{_CREATED}([0-9]{{5}}/[0-9]{{3}}/[0-9]{{5}}){_SUBMISSION}")
_STATE_KEY = re.compile(r"jobs/[^/]+/work/([0-9a-f]{12})/state\.json")
_END_OF_TIME_MS = 10**13 - 1


def newest_first(at: float) -> str:
    """A key fragment that sorts later times first."""
    return f"{_END_OF_TIME_MS - round(at * 1000):013d}"


def time_of(fragment: str) -> float:
    """The inverse of `newest_first`."""
    return (_END_OF_TIME_MS - int(fragment)) / 1000


def created_key(created_at: float, token: str, job_id: str) -> str:
    age = newest_first(created_at)  # in nested folders, so that each stays small
    return f"{_CREATED}{age[:5]}/{age[5:8]}/{age[8:]}-{token}-{job_id}"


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
        return created_key(self.created_at, self.token, self.id)


def find(store: Store, job_id: str) -> Job | None:
    """A damaged job.json is restored from its copy. Without one, this raises Damaged."""
    if not is_name(job_id):
        return None
    job = Job.read(store, job_key(job_id, "job.json"), partial(_from_copy, store, job_id))
    if job and job.id != job_id:
        raise _beyond_repair(store, job_id)
    return job


def load(store: Store, job_id: str) -> Job:
    if job := find(store, job_id):
        return job
    raise errors.JobNotFound(job_id)


def resolve(store: Store, listing: Listing) -> Job | None:
    """The job, unless its submission is still under way, or never finished."""
    job = find(store, listing.id)
    return job if job and Listing.of(job).active_key == listing.active_key else None


def restore(store: Store, listing: Listing) -> bool:
    """Put back a job.json that something else has deleted.

    Returns whether the submission took effect, though `resolve` did not find it. A stray copy of
    an index entry is such a case too.
    """
    if (job := find(store, listing.id)) and job.token == listing.token:
        return True
    job = _copy(store, listing.id, listing.token)
    if job is None or not transitions.has_state(store, job):
        return False
    store.create(job.key("job.json"), job.encode())
    return True


def active(store: Store, queue: str | None = None) -> Iterator[tuple[Listing, float]]:
    """Each submission that is not yet retired, oldest first, with when it was last touched."""
    for entry in store.entries(f"{_ACTIVE}{queue}/" if queue else _ACTIVE):
        if (key := _ACTIVE_KEY.fullmatch(entry.key)) and is_name(key[4]):
            yield Listing(key[1], int(key[2]) / 1000, key[3], key[4]), entry.modified_at


def created(store: Store, after: str = "") -> Iterator[tuple[str, str]]:
    """The id and token of every job, newest first, beyond the `created_key` that is `after`."""
    return ((listing.id, listing.token) for listing in _created(store, after))


def created_before(store: Store, moment: float) -> Iterator[Listing]:
    return _created(store, created_key(moment, "", ""))


def listings_of(store: Store, job_id: str) -> list[Listing]:
    """The submissions under an id, by a scan: for a job whose job.json cannot be read."""
    listings = chain(_created(store), (listing for listing, _ in active(store)))
    return list({listing.token: listing for listing in listings if listing.id == job_id}.values())


def tokens_of(store: Store, job_id: str) -> list[str]:
    """The tokens of the submissions under an id that have a state, by a scan of their folders."""
    keys = (_STATE_KEY.fullmatch(entry.key) for entry in store.entries(job_key(job_id, "work/")))
    return [key[1] for key in keys if key]


def mark_active(store: Store, listing: Listing) -> None:
    store.put(listing.active_key, b"")


def is_unlisted(store: Store, job: Job) -> bool:
    """Whether an unfinished job has lost its index entry, so that no worker would find it."""
    return store.get(Listing.of(job).active_key) is None and store.get(job.key(MANIFEST)) is None


def commit(store: Store, job: Job) -> Job:
    """Make a staged job visible. If an identical submission has the id, return that job."""
    listing = Listing.of(job)
    if store.get(listing.active_key) is None:
        raise errors.InputRefused(
            "The input stalled for so long that its first lines were swept away."
        )
    store.both(lambda: transitions.create(store, job), lambda: store.put(listing.created_key, b""))
    while not store.create(job.key("job.json"), job.encode()):
        try:
            existing = find(store, job.id)
        except errors.UnknownFormat:
            discard(store, listing)
            raise
        if existing is None:
            continue
        if existing.token == job.token:
            break
        if not transitions.has_state(store, existing):  # its deletion was cut short
            delete(store, existing)
            continue
        if existing.digest == job.digest:
            shard_files.restore_shards(store, existing, job)
            if is_unlisted(store, existing):
                mark_active(store, Listing.of(existing))
        discard(store, listing)
        if existing.digest != job.digest:
            raise errors.JobConflict(
                f"The job {job.id!r} exists already, with another input or other options: "
                "choose another id, or delete it first."
            )
        return existing
    with suppress(errors.StoreError):  # the job exists now, so the caller must not hear otherwise
        store.put(job.work_key("job.json"), job.encode())
    return job


def discard(store: Store, listing: Listing) -> None:
    """Remove what one submission wrote for itself."""
    leftovers.remove(store, listing.id, listing.token, "work")
    store.delete(listing.created_key)
    store.delete(listing.active_key)


def retire(store: Store, job: Job) -> None:
    """Drop a finished job's checkpoints. Its shards stay for `retry`, its leases as a fence."""
    leftovers.remove(store, job.id, job.token, "records")
    store.delete(Listing.of(job).active_key)


def delete(store: Store, job: Job) -> None:
    """If this is cut short, `tick` finds an active job without a state, and finishes it."""
    listing = Listing.of(job)
    mark_active(store, listing)
    transitions.delete(store, job.id, job.token)
    if resolve(store, listing):
        _delete_public_files(store, job.id)
    discard(store, listing)


def delete_unreadable(store: Store, job_id: str) -> None:
    """Remove a job whose job.json cannot be read. That goes last, so this can be repeated."""
    for token in tokens_of(store, job_id):
        transitions.delete(store, job_id, token)
        leftovers.remove(store, job_id, token, "work")
    for listing in listings_of(store, job_id):
        discard(store, listing)
    _delete_public_files(store, job_id)


def _delete_public_files(store: Store, job_id: str) -> None:
    for name in (MANIFEST, OUTPUT, ERRORS, "job.json"):
        store.delete(job_key(job_id, name))


def _created(store: Store, after: str = "") -> Iterator[Listing]:
    """The index of creation times does not record the queue, so each listing has the default."""
    for entry in store.entries(_CREATED, after):
        if (key := _CREATED_KEY.fullmatch(entry.key)) and is_name(key[3]):
            yield Listing("default", time_of(key[1].replace("/", "")), key[2], key[3])


def _from_copy(store: Store, job_id: str) -> Job:
    for token in tokens_of(store, job_id):
        if job := _copy(store, job_id, token):
            return job
    raise _beyond_repair(store, job_id)


def _copy(store: Store, job_id: str, token: str) -> Job | None:
    """The backup of job.json. Jobs of the first release have none."""
    with suppress(errors.Damaged):
        job = Job.read(store, f"{work_folder(job_id, token)}job.json")
        return job if job and (job.id, job.token) == (job_id, token) else None
    return None


def _beyond_repair(store: Store, job_id: str) -> errors.Damaged:
    return errors.Damaged(
        f"{store.address}/{job_key(job_id, 'job.json')} is damaged. Restore it, or else cancel "
        "the job to keep the answers that it has, or delete it."
    )
