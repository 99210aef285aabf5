"""Picks stretches of lines from across a job, in the order in which a worker would run them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from batchmill.jobs.endpoints.identity import shared_digest
from batchmill.jobs.records import Line
from batchmill.jobs.reuse import candidates
from batchmill.jobs.reuse.candidates import Origin
from batchmill.jobs.reuse.repeats import Repeats
from batchmill.jobs.state import shard_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store
from batchmill.jobs.submit.intake import SeenIds

_STRETCH_LINES = 32
_STRETCH_BYTES = 256 << 10
_SAMPLE_BYTES = 12 << 20


class Stretch(NamedTuple):
    """Neighbouring lines, which share prefixes as they do in the whole job."""

    lines: list[Line]
    before: Line | None  # the line that would have run just before them

    def new_bytes(self) -> int:
        """What each line has that the one before it lacks, which is what its prompt costs."""
        bodies = [line.body for line in (self.before or self.lines[0], *self.lines)]
        return sum(_differing(*pair) for pair in pairwise(bodies))


class Scale(NamedTuple):
    """From the sample to the job."""

    lines: float
    bytes: float
    missed: float  # the job's new bytes that `lines` leaves out, as a share of the sample's bytes


@dataclass
class Sample:
    stretches: list[Stretch] = field(default_factory=list)
    total_lines: int = 0  # of all that would run
    total_bytes: int = 0
    total_new_bytes: int = 0

    @property
    def lines(self) -> list[Line]:
        return [line for stretch in self.stretches for line in stretch.lines]

    def scale(self) -> Scale:
        count, weight = _size(self.lines)
        new = sum(stretch.new_bytes() for stretch in self.stretches)
        by_lines = self.total_lines / count
        missed = (self.total_new_bytes - by_lines * new) / weight
        return Scale(by_lines, self.total_bytes / weight, missed)

    def thin(self) -> bool:
        """Drop every other stretch. Returns False if too few would be left."""
        if len(self.stretches) < 4:
            return False
        self.stretches = self.stretches[::2]
        return True


def take_sample(lines: Iterable[Line], max_lines: int) -> Sample:
    """Evenly spaced stretches, in one pass: the spacing doubles whenever the sample is full."""
    sample, spacing, size = Sample(), 1, (0, 0)
    for index, stretch in enumerate(_stretches(lines)):
        count, weight = _size(stretch.lines)
        sample.total_lines += count
        sample.total_bytes += weight
        sample.total_new_bytes += stretch.new_bytes()
        if index % spacing == 0:
            sample.stretches.append(stretch)
            size = size[0] + count, size[1] + weight
            if (size[0] > max_lines or size[1] > _SAMPLE_BYTES) and sample.thin():
                spacing, size = 2 * spacing, _size(sample.lines)
    return sample


def lines_to_run(
    store: Store, job: Job, model: int, is_reusable: Callable[[Line, Origin], bool]
) -> Iterator[Line]:
    """The model's lines, less those that would get a copy of an answer."""
    repeats, seen = Repeats(store, job), SeenIds()
    for shard in (index for index, shard in enumerate(job.shards) if shard.model == model):
        earlier = candidates.read(store, job, shard)
        for line in shard_files.read_shard(store, job, shard):
            found = earlier.by_line.get(line.number, ()) if earlier else ()
            if any(is_reusable(line, candidate.origin) for candidate in found):
                continue
            is_repeated = repeats and (digest := shared_digest(line)) and digest in repeats
            if not is_repeated or seen.first_line(digest.hex(), line.number) == line.number:
                yield line


def _stretches(lines: Iterable[Line]) -> Iterator[Stretch]:
    stretch, weight = Stretch([], None), 0
    for line in lines:
        if len(stretch.lines) == _STRETCH_LINES or weight > _STRETCH_BYTES:
            yield stretch
            stretch, weight = Stretch([], stretch.lines[-1]), 0
        stretch.lines.append(line)
        weight += len(line.body)
    if stretch.lines:
        yield stretch


def _differing(before: bytes, body: bytes) -> int:
    """The bytes between the start and the end that two bodies have in common."""
    size = min(len(before), len(body))
    start = int.from_bytes(before[:size]) ^ int.from_bytes(body[:size])
    end = int.from_bytes(before[-size:], "little") ^ int.from_bytes(body[-size:], "little")
    return max(len(body) - 2 * size + (start.bit_length() + end.bit_length()) // 8, 0)


def _size(lines: list[Line]) -> tuple[int, int]:
    return len(lines), sum(len(line.body) for line in lines)
