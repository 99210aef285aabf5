"""Text to token ids: one text at once, or a batch beside the caller's other work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from batchmill.worker.tokenizing.frames import read_frame
from batchmill.worker.tokenizing.token_table import TokenTable
from batchmill.worker.tokenizing.word_cache import Lookup, WordCache, keeps_words_apart


class Text(NamedTuple):
    text: str
    add_special_tokens: bool


class TextEncoder:
    def __init__(
        self, backend: Any, token_bytes: TokenTable, size: int, bos_id: int | None
    ) -> None:
        self._backend = backend
        self._bos_id = bos_id
        self._words = WordCache(token_bytes, size) if keeps_words_apart(backend) else None
        self._frame = read_frame(backend)
        self._thread = ThreadPoolExecutor(1)  # the library releases the GIL

    def encode(self, text: Text) -> list[int]:
        lookup = self._look_up(text.text)
        return self._complete(text, lookup, self._encode_bare([lookup.query])[0].ids)

    def start(self, texts: Sequence[Text]) -> Callable[[], list[list[int]]]:
        """Start on a batch. The function that is returned waits for its ids."""
        lookups = [self._look_up(text) for text, _ in texts]
        encodings = self._thread.submit(self._encode_bare, [lookup.query for lookup in lookups])
        return lambda: [
            self._complete(text, lookup, encoding.ids)
            for text, lookup, encoding in zip(texts, lookups, encodings.result(), strict=True)
        ]

    def _look_up(self, text: str) -> Lookup:
        return self._words.look_up(text) if self._words else Lookup(text)

    def _encode_bare(self, texts: list[str]) -> Any:
        return self._backend.encode_batch_fast(texts, add_special_tokens=False)

    def _complete(self, text: Text, lookup: Lookup, ids: list[int]) -> list[int]:
        """A text's ids, from those of its lookup's query."""
        if self._words and lookup.known:
            ids = self._words.complete(lookup, ids) or self._encode_bare([text.text])[0].ids
        if not text.add_special_tokens:
            return ids
        if self._frame is None:
            framed = self._backend.encode_batch_fast([text.text])[0]
            ids, has_start = framed.ids, any(framed.special_tokens_mask[:1])
        else:
            before, _, after, _ = self._frame
            ids, has_start = [*before, *ids, *after], bool(before)
        return ids[1:] if has_start and ids[:2] == [self._bos_id] * 2 else ids
