"""What a job's templates found missing in its rows. No line fails for it, so the summary tells."""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel, Field

from batchmill.jobs.requests.errors import shown

_MAX_NAMES = 100  # rows of JSON may each have keys of their own
_LISTED = 5


class CellCounts(BaseModel):
    """Each counts rows, by a column's name."""

    empty: Counter[str] = Field(default_factory=Counter)
    absent: Counter[str] = Field(default_factory=Counter)  # named by a message, left as written

    def add(self, empty: Iterable[str], absent: Iterable[str]) -> None:
        for counts, names in (self.empty, empty), (self.absent, absent):
            counts.update(name for name in names if name in counts or len(counts) < _MAX_NAMES)

    def __bool__(self) -> bool:
        return bool(self.empty or self.absent)


def empty_cells_advice(empty: dict[str, int]) -> list[str]:
    if not empty:
        return []
    total = sum(empty.values())
    cells = "1 empty cell" if total == 1 else f"{total:,} empty cells"
    return [f"The templates read {cells}: {_by_column(empty, '{count:,} in {name}')}."]


def absent_columns_warnings(absent: dict[str, int]) -> list[str]:
    if not absent:
        return []
    names = _by_column(absent, "{name} in {count:,} of the rows")
    return [f"--set messages has braces that were sent as written, as there is no column {names}."]


def _by_column(counts: dict[str, int], form: str) -> str:
    commonest = Counter(counts).most_common(_LISTED)
    listed = ", ".join(form.format(name=shown(name), count=count) for name, count in commonest)
    return listed + ", and more" * (len(counts) > _LISTED)
