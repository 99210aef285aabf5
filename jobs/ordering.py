"""Puts a job's checkpointed records back in input order, one section at a time."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from tempfile import SpooledTemporaryFile

from batchmill.jobs.errors import StoreUnavailable
from batchmill.jobs.job import Job
from batchmill.jobs.leases import ShardState, read_piece, read_records, read_shard
from batchmill.jobs.records import Problem, Recorded, failure, unpack_records
from batchmill.jobs.store import Store

_MEMORY_BYTES = 96 << 20  # a section's records go to a temporary file beyond this
_READS_AT_ONCE = 8


def sections(job: Job) -> Iterator[tuple[int, range]]:
    """Each section's index and shards."""
    start = 0
    for index, section in zip(count(), job.sections):
        yield index, range(start, start + section.shard_count)
        start += section.shard_count


def ordered_records(
    store: Store, job: Job, unfinished: Mapping[int, list[str]], unrun: Mapping[int, Problem]
) -> Iterator[Recorded]:
    """Every record of the job.

    `unfinished` gives the checkpoints that count for each shard that is not done. Its other
    lines get their model's problem in `unrun`, or no record if there is none.
    """

    def checkpoints_of(shard: int) -> list[str]:
        if shard in unfinished:
            return unfinished[shard]
        return ShardState.model_validate_json(read_piece(store, job.lease_key(shard))).checkpoints

    def gather(section: int, shards: range) -> Iterator[Recorded]:
        if job.sections[section].settled_lines:
            yield from unpack_records(read_piece(store, job.settled_key(section)))
        names = zip(shards, store.map(checkpoints_of, shards), strict=True)
        pieces = [(shard, name) for shard, checkpoints in names for name in checkpoints]
        recorded = set()
        for start in range(0, len(pieces), _READS_AT_ONCE):
            some = pieces[start : start + _READS_AT_ONCE]
            for records in store.map(lambda piece: read_records(store, job, *piece), some):
                for record in records:
                    recorded.add(record.number)
                    yield record
        for shard in shards:
            if shard in unfinished and (problem := unrun.get(job.shards[shard].model)):
                for line in read_shard(store, job, shard):
                    if line.number not in recorded:
                        yield failure(job.token, line, problem)

    for section, shards in sections(job):
        yield from _sorted(gather(section, shards))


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
