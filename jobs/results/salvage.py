"""Salvages a job whose job.json is lost. It can run nothing more, but its answers are kept."""

import datetime
import re
import time
from contextlib import suppress

from batchmill.jobs.errors import Damaged
from batchmill.jobs.options import JobOptions
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import NO_LOCATION, Job, JobModel, Section, Shard, work_folder
from batchmill.jobs.store import Store

_UNKNOWN = JobModel(name="unknown", location=NO_LOCATION, revision=None, quantize=None, dtype=None)


def load_or_salvage(store: Store, job_id: str) -> Job:
    try:
        return catalog.load(store, job_id)
    except Damaged:
        tokens = catalog.tokens_of(store, job_id)
        listings = [each for each in catalog.listings_of(store, job_id) if each.token in tokens]
        if not listings:
            raise

    def has_leases(listing: catalog.Listing) -> bool:
        """A submission that was killed before it took effect has none."""
        return any(store.entries(f"{work_folder(job_id, listing.token)}leases/"))

    return _infer_job(store, max(listings, key=has_leases))


def replace_damaged(store: Store, salvaged: Job) -> None:
    """Store a salvaged job as job.json, so that `tick` and `status` can read it."""
    with suppress(Damaged):
        Job.read(store, salvaged.key("job.json"), lambda: salvaged)


def _infer_job(store: Store, listing: catalog.Listing) -> Job:
    folder = work_folder(listing.id, listing.token)
    shards = _row_counts(store, f"{folder}shards/", r"([0-9]{8})")
    settled = _row_counts(store, f"{folder}records/", r"intake-([0-9]{6})")
    return Job(
        id=listing.id,
        token=listing.token,
        digest="",
        created_at=listing.created_at,
        expires_at=time.time(),  # so no worker of any release takes a shard
        date=datetime.date.fromtimestamp(listing.created_at),
        options=JobOptions(queue=listing.queue),
        origin={},
        endpoints=[],
        models=[_UNKNOWN],
        sections=[*(Section(0, lines) for lines in settled), Section(len(shards), 0)],
        shards=[Shard(0, lines) for lines in shards],
        total=sum(shards) + sum(settled),
        settled=Counts(),
        is_stand_in=True,
    )


def _row_counts(store: Store, folder: str, name: str) -> list[int]:
    """The rows in each object of one kind, by the number in its name."""

    def rows_in(key: str) -> int:
        found = store.get(key)
        return found.data.count(b"\n") if found else 0

    pattern = re.compile(re.escape(folder) + name)
    matches = (pattern.fullmatch(entry.key) for entry in store.entries(folder))
    keys = {int(match[1]): match[0] for match in matches if match}
    counts = dict(zip(keys, store.map(rows_in, keys.values()), strict=True))
    return [counts.get(number, 0) for number in range(max(keys, default=-1) + 1)]
