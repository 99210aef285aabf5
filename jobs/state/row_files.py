"""The rows of a job's table, stored in parts so that its results can be joined to them.

A part's key names its lines and its encoding, and job.json has its checksum.
"""

import re
from typing import Literal, NamedTuple, cast

from batchmill.jobs.errors import Damaged
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum

Encoding = Literal["arrow", "jsonl.gz"]  # an Arrow stream, or an object for each row
_NAME = re.compile(r"rows/([0-9]+)-([0-9]+)\.(arrow|jsonl\.gz)")


class RowPart(NamedTuple):
    first: int  # a line's number
    last: int
    encoding: Encoding

    @property
    def name(self) -> str:
        """Its key within the job's work folder."""
        return f"rows/{self.first:010d}-{self.last:010d}.{self.encoding}"


def parts_of(job: Job) -> list[RowPart]:
    """In input order. A job of requests in JSON has none, and nor has one of the first release."""
    found = filter(None, map(_NAME.fullmatch, job.checksums))
    return sorted(RowPart(int(it[1]), int(it[2]), cast("Encoding", it[3])) for it in found)


def read_part(store: Store, job: Job, part: RowPart) -> bytes:
    found = store.get(job.work_key(part.name))
    if found and checksum(found.data) == job.checksums[part.name]:
        return found.data
    raise Damaged(
        f"{store.address}/{job.work_key(part.name)} {'is damaged' if found else 'has been deleted'}"
        f": it held the input's rows {part.first:,} to {part.last:,}. Submit the same input under "
        "the same id to restore them, or pass --partial for a table without their cells."
    )


def restore_rows(store: Store, job: Job, resubmitted: Job) -> None:
    """Replace damaged parts with those of a second submission of the same input."""
    for part in parts_of(job):
        try:
            read_part(store, job, part)
        except Damaged:
            found = store.get(resubmitted.work_key(part.name))
            if found and checksum(found.data) == job.checksums[part.name]:
                store.put(job.work_key(part.name), found.data)
