"""Finds repeated ids among millions, in 16 bytes each where a set would take 100."""

from collections import defaultdict
from hashlib import blake2b

from batchmill.jobs.inputs import BadLine, GoodLine

_KEY_BYTES = 12
_LINE_BYTES = 4


class SeenIds:
    def __init__(self) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)

    def check(self, line: GoodLine) -> GoodLine | BadLine:
        """The line itself, or its failure if an earlier line has its custom_id."""
        if (first := self.first_line(line.custom_id, line.line)) == line.line:
            return line
        message = f"Line {first} has this custom_id already: give each line its own."
        return BadLine(*line[:3], "duplicate_custom_id", message, "custom_id")

    def first_line(self, custom_id: str, line: int) -> int:
        """The line on which `custom_id` first appeared: `line` itself if it is new."""
        digest = blake2b(custom_id.encode(), digest_size=_KEY_BYTES + 2).digest()
        key, bucket = digest[:_KEY_BYTES], self._buckets[digest[_KEY_BYTES:]]
        at = bucket.find(key)  # a false match, aligned or not, is as unlikely as 96 equal bits
        if at < 0:
            bucket += key + line.to_bytes(_LINE_BYTES)
            return line
        return int.from_bytes(bucket[at + _KEY_BYTES : at + _KEY_BYTES + _LINE_BYTES])
