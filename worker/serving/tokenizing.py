"""Requests on their way through the tokenizer, which works on one batch while the next gathers."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from batchmill.worker.frontend.processing.prompts import Tokenized
from batchmill.worker.tokenizing.encoder import Text, TextEncoder

# Some 30 ms of work, beside which a thread's wait for the GIL is short.
_BATCH_CHARACTERS = 1 << 18
_BATCH_REQUESTS = 128


class TokenizingQueue:
    """Calls `on_tokenized` for each request in turn, from within `add` or `flush`."""

    def __init__(self, encoder: TextEncoder, on_tokenized: Callable[[int, Tokenized], None]):
        self._encoder = encoder
        self._on_tokenized = on_tokenized
        self._gathered: dict[int, Sequence[Text]] = {}
        self._characters = 0
        self._finish_started: Callable[[], None] = lambda: None

    def add(self, key: int, texts: Sequence[Text]) -> None:
        self._gathered[key] = texts
        self._characters += sum(len(text) for text, _ in texts)
        if self._characters >= _BATCH_CHARACTERS or len(self._gathered) >= _BATCH_REQUESTS:
            self._advance()

    def flush(self) -> None:
        if self._gathered:
            self._advance()
        self._advance()

    def _advance(self) -> None:
        """Start on the gathered requests, and finish those that were started before."""
        batch, self._gathered, self._characters = self._gathered, {}, 0
        texts = list(dict.fromkeys(text for own in batch.values() for text in own))
        wait: Callable[[], list[list[int]]] = list
        with suppress(Exception):  # as when no thread can be had; `finish` then finds no tokens
            wait = self._encoder.start(texts) if texts else list

        def finish() -> None:
            tokenized: Tokenized = {}
            with suppress(Exception):  # each request then tokenizes its own, and fails alone
                tokenized = dict(zip(texts, wait(), strict=True))
            for key in batch:
                self._on_tokenized(key, tokenized)

        finish_earlier, self._finish_started = self._finish_started, finish
        finish_earlier()
