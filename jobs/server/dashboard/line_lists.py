"""Finds a line's section, shard or number in a job's line lists, far smaller than its records."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from batchmill.jobs.state import shard_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store


class Matches(NamedTuple):
    """The lines of one section that have a custom_id."""

    lines: list[int]
    last_line: int  # of the section
    is_whole: bool  # False if the ids of some lines are not listed


class LineLists:
    def __init__(self, store: Store, job: Job) -> None:
        spans = shard_files.sections(job)
        self._counts = [shard_files.line_count(job, *span) for span in spans]
        self._ends = list(accumulate(self._counts))
        self._rows = lru_cache(maxsize=1)(partial(shard_files.read_line_rows, store, job))
        self._first_lines: dict[int, int] = {}

    def section_of(self, line: int) -> int:
        """Blank lines take a number but no room, so a line may be before where counting puts it."""
        latest = min(bisect_left(self._ends, line), len(self._ends) - 1)
        if latest == 0 or self._first_line(latest) <= line:
            return latest
        return max(bisect_right(range(latest), line, key=self._first_line) - 1, 0)

    def shards_of(self, lines: Iterable[int]) -> set[int]:
        """The shards that hold these lines. One that was settled at submission is in none."""
        shards, rest = set(), set(lines)
        while rest:
            line = min(rest)
            rows = self._rows(self.section_of(line))
            found = {row[0]: row[3] for row in rows if row[0] in rest}
            shards |= set(found.values())
            rest -= {line, *found}
        return shards - {None}

    def matches(self, section: int, custom_ids: Collection[str]) -> Matches:
        rows = self._rows(section)
        return Matches(
            sorted(row[0] for row in rows if row[1] in custom_ids),
            max((row[0] for row in rows), default=self._ends[section]),
            len(rows) == self._counts[section],
        )

    def _first_line(self, section: int) -> int:
        if section not in self._first_lines:
            counted = self._ends[section] - self._counts[section] + 1
            numbers = (row[0] for row in self._rows(section))
            self._first_lines[section] = min(numbers, default=counted)
        return self._first_lines[section]
