"""Finds where a prompt parts from those that are still waiting."""

from bisect import bisect_left, insort
from collections.abc import Hashable

from batchmill.worker.engine.kv_cache.prefix_cache import TOKEN_BYTES, shared_tokens
from batchmill.worker.engine.sequence import Sequence

_AFTER_ANY_TOKEN = b"\xff" * TOKEN_BYTES


class Forks:
    def __init__(self) -> None:
        self._keys: dict[Sequence, bytes] = {}
        self._waiting: set[Sequence] = set()
        self._sorted: dict[Hashable, list[bytes]] = {}  # by way of scoring, as the trees are

    def add(self, sequence: Sequence) -> None:
        if sequence.uses_prefix_cache:
            self._waiting.add(sequence)
            insort(self._peers(sequence), self._key(sequence))

    def stop_waiting(self, sequence: Sequence) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)
            peers = self._peers(sequence)
            del peers[bisect_left(peers, self._key(sequence))]

    def remove(self, sequence: Sequence) -> None:
        self.stop_waiting(sequence)
        self._keys.pop(sequence, None)

    def first_from(self, sequence: Sequence, position: int) -> int | None:
        """The first place from `position` on at which a waiting sequence could take over."""
        key, peers = self._key(sequence), self._peers(sequence)
        ahead = int(sequence.scores_prompt)  # a position's score depends on the next token too
        size = (position + ahead) * TOKEN_BYTES
        if len(prefix := key[:size]) < size:
            return None
        first, end = bisect_left(peers, prefix), bisect_left(peers, prefix + _AFTER_ANY_TOKEN)
        if first == end:
            return None
        return min(shared_tokens(key, peers[first]), shared_tokens(key, peers[end - 1])) - ahead

    def _peers(self, sequence: Sequence) -> list[bytes]:
        return self._sorted.setdefault(sequence.request.prompt_scoring, [])

    def _key(self, sequence: Sequence) -> bytes:
        """The tokens that a sequence can share. It always computes its last one, for the logits."""
        if sequence not in self._keys:
            end = sequence.prompt_length - (not sequence.scores_prompt)
            self._keys[sequence] = sequence.packed(0, end)
        return self._keys[sequence]
