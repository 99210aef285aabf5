"""Log-probabilities, packed. As Python objects they would take about ten times the memory."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self


class TokenLogprob(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place, best first."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class TokenLogprobs:
    """A row of 32-bit words for each token: its logprob, `width` ids, and their logprobs.

    If the tokens' ranks were asked for, `rank_words` has another word for each.
    """

    __slots__ = ("rank_words", "rows", "width")

    def __init__(
        self, width: int = 0, rows: bytes | bytearray = b"", rank_words: bytes = b""
    ) -> None:
        self.width = width
        self.rows = bytearray(rows)
        self.rank_words = rank_words

    @classmethod
    def joined(cls, parts: Iterable["TokenLogprobs"]) -> Self:
        whole = cls()
        for part in parts:
            whole.extend(part)
        return whole

    def extend(self, more: "TokenLogprobs") -> None:
        if not self.rows:
            self.width = more.width
        elif more.rows and more.width != self.width:
            raise ValueError("Logprobs with different numbers of alternatives cannot be joined.")
        self.rows += more.rows
        self.rank_words += more.rank_words

    def narrowed(self, width: int) -> "TokenLogprobs":
        """The same, with no more than `width` alternatives."""
        if width >= self.width:
            return self
        ids_end, middle = 4 * (1 + width), 4 * (1 + self.width)
        kept = bytearray()
        for at in range(0, len(self.rows), self._row_bytes):
            kept += self.rows[at : at + ids_end] + self.rows[at + middle : at + middle + 4 * width]
        return TokenLogprobs(width, kept, self.rank_words)

    def logprobs(self) -> list[float]:
        return self._column("f", 0)

    def ranks(self) -> list[int]:
        return memoryview(self.rank_words).cast("i").tolist()

    def top_ids(self, rank: int) -> list[int]:
        return self._column("i", 1 + rank)

    def top_logprobs(self, rank: int) -> list[float]:
        return self._column("f", 1 + self.width + rank)

    @property
    def size(self) -> int:
        """The number of log-probabilities, alternatives included."""
        return len(self) * (1 + self.width)

    @property
    def is_finite(self) -> bool:
        """Whether the tokens' own logprobs are finite. An alternative's need not be."""
        return math.isfinite(sum(self.logprobs()))

    def __len__(self) -> int:
        return len(self.rows) // self._row_bytes

    def __getitem__(self, tokens: slice) -> "TokenLogprobs":
        start, stop, step = tokens.indices(len(self))
        if step != 1:
            raise ValueError("Logprobs can only be sliced in steps of one.")
        size = self._row_bytes
        rank_words = self.rank_words[4 * start : 4 * stop]
        return TokenLogprobs(self.width, self.rows[start * size : stop * size], rank_words)

    def __iter__(self) -> Iterator[TokenLogprob]:
        middle = 1 + self.width
        for row in struct.iter_unpack(f"=f{self.width}i{self.width}f", self.rows):
            yield TokenLogprob(row[0], list(row[1:middle]), list(row[middle:]))

    def __add__(self, other: "TokenLogprobs") -> "TokenLogprobs":
        return TokenLogprobs.joined([self, other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenLogprobs | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"TokenLogprobs({list(self)})"

    def __reduce__(self) -> tuple[type, tuple[int, bytes, bytes]]:
        return TokenLogprobs, (self.width, bytes(self.rows), self.rank_words)

    @property
    def _row_bytes(self) -> int:
        return 4 * (1 + 2 * self.width)

    def _column(self, kind: Literal["f", "i"], word: int) -> list[Any]:
        with memoryview(self.rows) as view:
            return view.cast(kind)[word :: 1 + 2 * self.width].tolist()
