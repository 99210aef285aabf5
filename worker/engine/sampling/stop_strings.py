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
    """Watches one generation's output. Special tokens have no text, and match nothing."""

    def __init__(self, tokenizer: Tokenizer, request: EngineRequest) -> None:
        self._bytes_of = tokenizer.visible_bytes
        self._stops = [stop.encode() for stop in request.stop_strings]
        self._longest = max(map(len, self._stops), default=1)
        self._tokens_owed = request.min_tokens
        self._tail = b""

    def hit(self, token: int) -> bool:
        """Take the next output token, and say whether it completes a stop string."""
        piece = self._bytes_of[token]
        self._tail = self._tail[-self._longest :] + piece
        self._tokens_owed -= 1
        return self._tokens_owed < 0 and find_stop(self._tail, len(piece), self._stops) is not None
