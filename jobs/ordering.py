"""Puts a job's checkpointed records back in input order, one section at a time."""

from collections.abc import Iterable, Iterator
from itertools import count
from tempfile import SpooledTemporaryFile

from batchmill.jobs.errors import StoreUnavailable
from batchmill.jobs.job import Ending, Job
from batchmill.jobs.leases import MissingPiece, ShardState, read_piece
from batchmill.jobs.ledger import Survey
from batchmill.jobs.manifest import final_manifest
from batchmill.jobs.records import Problem, Recorded, failure, unpack_lines, unpack_records
from batchmill.jobs.store import Store

_MEMORY_BYTES = 96 << 20  # a section's records go to a temporary file beyond this
_READS_AT_ONCE = 8
_LOST = Problem(
    "batch_aborted",
    "This line ran, but its record was deleted from the store before the job ended. "
    "Use `batchmill retry` to run it again.",
)


def sections(job: Job) -> Iterator[tuple[int, range]]:
    """Each section's index and shards."""
    start = 0
    for index, section in zip(count(), job.sections):
        yield index, range(start, start + section.shard_count)
        start += section.shard_count


class OrderedRecords:
    """A job's records: all of them once its `ending` is fixed, and else those there are so far.

    Raises MissingPiece if the job ends while they are read. If something else has deleted a
    checkpoint, its lines get a failure. If even their ids are gone, that raises MissingPiece too,
    unless `partial` allows leaving them out.
    """

    def __init__(
        self, store: Store, survey: Survey, ending: Ending | None, *, partial: bool = False
    ) -> None:
        self.lost: set[int] = set()  # the shards that were found to lack a checkpoint
        self._store = store
        self._job = survey.job
        self._ending = ending
        self._is_partial = partial
        self._unfinished = ending.unfinished if ending else survey.checkpoints()
        self._checkpoints = {**survey.finished, **self._unfinished}

    def __iter__(self) -> Iterator[Recorded]:
        for section, shards in sections(self._job):
            yield from _sorted(self._gather(section, shards))

    def _gather(self, section: int, shards: range) -> Iterator[Recorded]:
        store, job = self._store, self._job
        if job.sections[section].settled_lines:
            yield from unpack_records(self._essential(job.settled_key(section)))
        store.map(self._read_lease, [it for it in shards if it not in self._checkpoints])
        pieces = [(shard, name) for shard in shards for name in self._checkpoints.get(shard, ())]
        recorded = set()
        for start in range(0, len(pieces), _READS_AT_ONCE):
            for data in store.map(self._read_checkpoint, pieces[start : start + _READS_AT_ONCE]):
                for record in unpack_records(data):
                    recorded.add(record.number)
                    yield record
        for shard in shards:
            if problem := self._problem_of(shard):
                for line in unpack_lines(self._essential(job.shard_key(shard))):
                    if line.number not in recorded:
                        yield failure(job.token, line, problem)

    def _problem_of(self, shard: int) -> Problem | None:
        """What the shard's lines get if they have no record."""
        if self._ending is None:
            return None
        if shard in self._unfinished:
            return self._ending.unrun[self._job.shards[shard].model]
        return _LOST if shard in self.lost else None

    def _read_lease(self, shard: int) -> None:
        if data := self._replaceable(shard, self._job.lease_key(shard)):
            self._checkpoints[shard] = ShardState.model_validate_json(data).checkpoints

    def _read_checkpoint(self, piece: tuple[int, str]) -> bytes:
        return self._replaceable(piece[0], self._job.checkpoint_key(*piece))

    def _replaceable(self, shard: int, key: str) -> bytes:
        data = self._unless_deleted(key)
        if not data:
            self.lost.add(shard)
        return data

    def _essential(self, key: str) -> bytes:
        return self._unless_deleted(key) if self._is_partial else read_piece(self._store, key)

    def _unless_deleted(self, key: str) -> bytes:
        try:
            return read_piece(self._store, key)
        except MissingPiece:
            self._job.read_state(self._store)
            if final_manifest(self._store, self._job.id):
                raise
            return b""


def _sorted(records: Iterable[Recorded]) -> Iterator[Recorded]:
    places = []
    try:
        with SpooledTemporaryFile(_MEMORY_BYTES) as spool:
            offset = 0
            for number, failed, text in records:
                places.append((number, failed, offset, len(text)))
                offset += spool.write(text)
            places.sort()
            for number, failed, offset, size in places:
                spool.seek(offset)
                yield Recorded(number, failed, spool.read(size))
    except OSError as error:
        raise StoreUnavailable(f"Cannot use a temporary file: {error.strerror}.") from error
