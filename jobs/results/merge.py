"""Puts a job's checkpointed records back in input order, one section at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, islice
from tempfile import SpooledTemporaryFile

from batchmill.jobs.errors import Damaged, StoreUnavailable
from batchmill.jobs.records import INPUT_LOST, Line, Problem, Recorded, failure
from batchmill.jobs.state import shard_files, transitions
from batchmill.jobs.state.job import MANIFEST, Ending
from batchmill.jobs.state.lease import read_lease
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.state.shard_files import MissingObject, read_checkpoint
from batchmill.jobs.store import Store

_MEMORY_BYTES = 96 << 20  # a section's records go to a temporary file beyond this
_RECORD_LOST = Problem(
    "batch_aborted",
    "This line ran, but its record was damaged or deleted in the store before the job ended. "
    "Use `batchmill retry` to run it again.",
)
_LINE_LOST = INPUT_LOST._replace(
    message=f"{INPUT_LOST.message} Its number is inferred, and may be too low after blank lines."
)


class OrderedRecords:
    """A job's records: one for each line once its `ending` is fixed, and else those there are.

    A line whose record is damaged or deleted gets a failure. Raises MissingObject if the job ends
    while they are read.
    """

    def __init__(self, store: Store, progress: JobProgress, ending: Ending | None) -> None:
        self.damage: list[str] = []  # what was found wrong with the stored records
        self.has_losses = False  # whether a line got a failure in place of a lost record
        self._store = store
        self._job = progress.job
        self._ending = ending
        self._unfinished = ending.unfinished if ending else progress.checkpoints()
        self._checkpoints = {**progress.finished, **self._unfinished}
        for shard, lease in progress.unfinished.items():
            if lease and shard in self._unfinished:
                self._checkpoints[shard] = [*self._unfinished[shard], *lease.salvaged]

    def __iter__(self) -> Iterator[Recorded]:
        return self.starting_at(0)

    def starting_at(self, first: int, backwards: bool = False) -> Iterator[Recorded]:
        """The records of the section `first` and of those after it, or else before it."""
        job, last = self._job, 0
        groups = [([section], shards) for section, shards in shard_files.sections(job)]
        if job.is_stand_in:  # nothing says which shards make up a section
            groups = [(list(range(len(job.sections))), range(len(job.shards)))]
        first = min(first, len(groups) - 1)
        for group in groups[first::-1] if backwards else groups[first:]:
            for record in _sorted(self._one_for_each_line(*group, last), backwards):
                last = 0 if backwards else record.number
                yield record

    def _one_for_each_line(
        self, sections: list[int], shards: range, after: int
    ) -> Iterator[Recorded]:
        store, job = self._store, self._job
        lines: dict[int, tuple[Line, int | None]] = {}
        for section in sections if self._ending else ():
            lines |= shard_files.read_line_list(store, job, section)
        total = sum(job.sections[section].settled_lines for section in sections)
        total += sum(job.shards[shard].lines for shard in shards)
        unlisted = total - len(lines)  # the lines whose numbers are not known
        recorded: set[int] = set()
        for record in self._stored(sections, shards):
            is_listed = record.number in lines
            if record.number > after and record.number not in recorded and (is_listed or unlisted):
                unlisted -= not is_listed
                recorded.add(record.number)
                yield record
        if self._ending:
            yield from self._failures(self._ending, lines, recorded)
            unused = (n for n in count(after + 1) if n not in lines and n not in recorded)
            for number in islice(unused, unlisted):
                self.has_losses = True
                yield failure(job.token, Line(number, None, None), _LINE_LOST)

    def _failures(
        self, ending: Ending, lines: Mapping[int, tuple[Line, int | None]], recorded: set[int]
    ) -> Iterator[Recorded]:
        for number in lines.keys() - recorded:
            line, shard = lines[number]
            problem = None
            if shard in self._unfinished:
                problem = ending.unrun.get(self._job.shards[shard].model)
            if problem is None:
                self.has_losses = True
                problem = INPUT_LOST if shard is None else _RECORD_LOST
            yield failure(self._job.token, line, problem)

    def _stored(self, sections: list[int], shards: range) -> Iterator[Recorded]:
        store, job = self._store, self._job
        for section in sections:
            if job.sections[section].settled_lines:
                yield from self._if_whole(shard_files.read_settled, section)
        store.map(self._read_lease, [shard for shard in shards if shard not in self._checkpoints])
        names = ((shard, name) for shard in shards for name in self._checkpoints[shard])
        for group in shard_files.few_at_a_time(names):
            for records in store.map(lambda pair: self._if_whole(read_checkpoint, *pair), group):
                yield from records

    def _read_lease(self, shard: int) -> None:
        """Find a finished shard's checkpoints. If its lease denies that, the lease was lost."""
        lease = read_lease(self._store, self._job, shard)[0]
        if lease and lease.done:
            self._checkpoints[shard] = lease.checkpoints
        else:
            self._checkpoints[shard] = shard_files.stored_checkpoints(self._store, self._job, shard)
            self._check_still_running()

    def _if_whole(
        self, read: Callable[..., Iterable[Recorded]], *where: object
    ) -> Iterable[Recorded]:
        try:
            return read(self._store, self._job, *where)
        except Damaged as damage:
            self._check_still_running()
            self.damage.append(str(damage))
            return []

    def _check_still_running(self) -> None:
        """Checkpoints also vanish when the job ends or is deleted, and that is no damage."""
        transitions.read_state(self._store, self._job)
        if self._store.get(self._job.key(MANIFEST)):
            raise MissingObject(f"The job {self._job.id!r} ended while it was being read.")


def _sorted(records: Iterable[Recorded], backwards: bool) -> Iterator[Recorded]:
    places = []
    try:
        with SpooledTemporaryFile(_MEMORY_BYTES) as spool:
            offset = 0
            for number, failed, text in records:
                places.append((number, failed, offset, len(text)))
                offset += spool.write(text)
            places.sort(reverse=backwards)
            for number, failed, offset, size in places:
                spool.seek(offset)
                yield Recorded(number, failed, spool.read(size))
    except OSError as error:
        raise StoreUnavailable(f"Cannot use a temporary file: {error.strerror}.") from error
