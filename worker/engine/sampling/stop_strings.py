"""Stop strings. They are matched as bytes, so it does not matter where tokens split a text."""

from collections.abc import Sequence

from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.tokenizing.tokenizer import Tokenizer


def find_stop(text: bytes, new: int, stops: Sequence[bytes]) -> tuple[int, int] | None:
    """The start and end of the earliest stop string that ends in the last `new` bytes."""
    old = len(text) - new
    matches = [
        (start, start + len(stop))
        for stop in stops
        if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
    ]
    return min(matches, default=None)


class StopStrings:
    """Watches one generation's output. A special token has text only if a stop string spells it."""

    def __init__(self, tokenizer: Tokenizer, request: EngineRequest) -> None:
        self._tokenizer = tokenizer
        self._stops = [stop.encode() for stop in request.stop_strings]
        self._longest = max(map(len, self._stops), default=1)
        self._last_bytes = set(b"".join(stop[-1:] for stop in self._stops))  # rare in a token
        self._tokens_owed = request.min_tokens
        self._tail = b""

    def hit(self, token: int) -> bool:
        """Take the next output token, and say whether it completes a stop string."""
        piece = self._bytes_of(token)
        self._tail = self._tail[-self._longest :] + piece
        self._tokens_owed -= 1
        if self._tokens_owed >= 0 or self._last_bytes.isdisjoint(piece):
            return False
        return find_stop(self._tail, len(piece), self._stops) is not None

    def skip(self) -> None:
        """Take a token that is not searched."""
        self._tail = b""
        self._tokens_owed -= 1

    def cut(self, tokens: list[int], pieces: list[bytes], keeps_stop: bool) -> list[bytes] | None:
        """The tokens' pieces up to the stop string that ends in the last one, if there is one."""
        seen = list(map(self._bytes_of, tokens))
        text = b"".join(seen)
        if not seen or not (match := find_stop(text, len(seen[-1]), self._stops)):
            return None
        kept, excess = list(pieces), len(text) - match[keeps_stop]
        for place in reversed(range(len(seen))):
            if excess <= 0:
                break
            kept[place] = kept[place][: max(len(seen[place]) - excess, 0)]
            excess -= len(seen[place])
        return kept

    def _bytes_of(self, token: int) -> bytes:
        piece: bytes = self._tokenizer.token_bytes[token]
        is_special = token in self._tokenizer.special_ids
        return b"" if is_special and not any(piece in stop for stop in self._stops) else piece
