"""Which requests occur more than once in a job. Workers remember the answers of only those."""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress

from batchmill.jobs.errors import Damaged
from batchmill.jobs.reuse.scratch import Scratch
from batchmill.jobs.state import shard_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store

MAX_REPEATS = 2_000_000  # a worker holds their list in memory
_PREFIX_BYTES = 8  # of a digest; a false match only has an answer remembered in vain


class RepeatFinder(Scratch):
    """If its temporary file fails it finds fewer repeats, which costs only their computation."""

    def __init__(self) -> None:
        super().__init__("CREATE TABLE seen (prefix BLOB); BEGIN")

    def add(self, digests: Iterable[bytes]) -> None:
        with suppress(sqlite3.DatabaseError):
            rows = ((digest[:_PREFIX_BYTES],) for digest in digests)
            self.db.executemany("INSERT INTO seen VALUES (?)", rows)

    def repeated(self) -> bytes:
        """The start of each digest that was added twice, in order."""
        query = (
            "SELECT prefix FROM seen GROUP BY prefix HAVING count(*) > 1 ORDER BY prefix LIMIT ?"
        )
        found = bytearray()
        with suppress(sqlite3.DatabaseError):
            for (prefix,) in self.db.execute(query, [MAX_REPEATS]):
                found += prefix
        return bytes(found)


class Repeats:
    """What `RepeatFinder` found. A damaged list is empty, so that each line runs by itself."""

    def __init__(self, store: Store, job: Job) -> None:
        self._prefixes = b""
        with suppress(Damaged):
            self._prefixes = shard_files.read_optional(store, job, job.repeats_key)

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def __contains__(self, digest: bytes) -> bool:
        prefixes, wanted = self._prefixes, digest[:_PREFIX_BYTES]
        starts = range(0, len(prefixes), _PREFIX_BYTES)
        index = bisect_left(starts, wanted, key=lambda at: prefixes[at : at + _PREFIX_BYTES])
        return prefixes.startswith(wanted, index * _PREFIX_BYTES)
