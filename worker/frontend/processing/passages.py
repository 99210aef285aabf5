"""What an embedding model or a reranker reads: a text or a pair, framed and cut to its length."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from batchmill.jobs.endpoints.pooling import PoolingRequest
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.frontend.processing.prompts import Tokenized, check_token_ids
from batchmill.worker.tokenizing.encoder import Text
from batchmill.worker.tokenizing.frames import Frame
from batchmill.worker.tokenizing.tokenizer import Tokenizer

_TOKENIZED_AHEAD = 1 << 16  # characters of one request
_MOST_CHARACTERS = 1 << 20  # that are read of a text, unless the model's length needs more
_LONG_TOKEN_LENGTH = 6  # few texts have so many characters a token
_TOKENS_OF_A_CUT = 128  # more than a cut through a word changes: WordPiece reads 100 characters


class Place(NamedTuple):
    """Where a request holds a text, for messages."""

    field: str
    item: int | None = None
    is_paired: bool = False

    def __str__(self) -> str:
        name = self.field if self.item is None else f"{self.field}[{self.item}]"
        return f"'{name}' with its query" if self.is_paired else f"'{name}'"


def places_in(field: str, count: int, is_paired: bool = False) -> list[Place]:
    return [Place(field, item if count > 1 else None, is_paired) for item in range(count)]


class Passage(NamedTuple):
    """The input of one engine request."""

    parts: Sequence[str | list[int]]  # one, or a pair
    frame: Frame
    place: Place
    ending: Sequence[int] = ()  # the last tokens of a single part, which truncation keeps
    opening: str = ""  # the start of a single part, which says nothing of the text by itself


class Encoded(NamedTuple):
    tokens: list[int]
    second_segment: int | None


class PassageEncoder:
    def __init__(self, tokenizer: Tokenizer, max_length: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._vocab_size = vocab_size
        self._enough_tokens = max_length + _TOKENS_OF_A_CUT
        self._head = self._enough_tokens * _LONG_TOKEN_LENGTH  # characters

    def texts(self, passages: Iterable[Passage]) -> list[Text]:
        """What may be tokenized ahead. Of a long text, only the start is ever read."""
        parts = (part for passage in passages for part in passage.parts if isinstance(part, str))
        texts = [Text(part[: self._head], False) for part in dict.fromkeys(parts)]
        return texts if sum(len(text) for text, _ in texts) <= _TOKENIZED_AHEAD else []

    def encode(
        self, request: PoolingRequest, passages: Sequence[Passage], tokenized: Tokenized
    ) -> list[Encoded]:
        """Raises RequestFailed."""
        known: dict[str, list[int]] = {}  # a query comes with each of its documents

        def tokens_of(part: str | list[int]) -> list[int]:
            if isinstance(part, list):
                return part
            if part not in known:
                known[part] = self._tokenize(part, tokenized)
            return known[part]

        encoded = []
        for passage in passages:
            parts = [tokens_of(part) for part in passage.parts]
            if sum(map(len, parts)) + passage.frame.size > self._limit(request):
                parts = self._truncated(request, passage, parts, len(tokens_of(passage.opening)))
            encoded.append(self._framed(parts, passage))
        return encoded

    def _tokenize(self, text: str, tokenized: Tokenized) -> list[int]:
        """All of a text's tokens, or more than the model reads. Tokenizing takes 100 bytes a
        character, so a text that is nearly all blanks is not followed to its end."""
        length = self._head
        while True:
            head = Text(text[:length], False)
            tokens = tokenized.get(head) or self._tokenizer.encode(*head)
            if length >= len(text) or len(tokens) > self._enough_tokens:
                return tokens
            if length > max(_MOST_CHARACTERS, 8 * self._head):
                raise RequestFailed(
                    "context_length_exceeded",
                    f"A text has only {len(tokens)} tokens in its first {length:,} characters, "
                    "and no more of it is read. Remove its blanks or its very long words.",
                )
            length *= 2

    def _limit(self, request: PoolingRequest) -> int:
        wanted = request.truncate_prompt_tokens
        return min(wanted, self._max_length) if wanted and wanted > 0 else self._max_length

    def _truncated(
        self, request: PoolingRequest, passage: Passage, parts: list[list[int]], opening: int
    ) -> list[list[int]]:
        """Fails rather than leave nothing of a text, as every text would then get one answer."""
        limit, place, ending = self._limit(request), passage.place, passage.ending
        if request.truncate_prompt_tokens is None:
            is_whole = max(map(len, parts)) <= self._enough_tokens
            length = sum(map(len, parts)) + passage.frame.size
            size = length if is_whole else f"over {self._enough_tokens}"
            raise RequestFailed(
                "context_length_exceeded",
                f"{place} comes to {size} tokens, and this model reads at most {limit}. Shorten "
                "it, or set 'truncate_prompt_tokens' to -1 to keep its start.",
                place.field,
            )
        room = limit - passage.frame.size
        if room < opening + len(ending) + len(parts):
            raise RequestFailed(
                "context_length_exceeded",
                f"{limit} tokens leave no room for {place._replace(is_paired=False)} beside the "
                "special tokens and any prompt or query before it.",
                place.field,
            )
        if len(parts) == 1:
            return [[*parts[0][: room - len(ending)], *ending]]
        # As transformers' `longest_first`: the shorter keeps up to half, and the longer the rest.
        first, second = map(len, parts)
        if min(first, second) > self._enough_tokens and room % 2:  # either may be the longer
            texts = (str(part)[:_MOST_CHARACTERS] for part in passage.parts)
            first, second = (len(self._tokenizer.encode(text, False)) for text in texts)
        shorter = min(first, second, room // 2)
        kept = room - shorter if first > second else shorter
        return [parts[0][:kept], parts[1][: room - kept]]

    def _framed(self, parts: list[list[int]], passage: Passage) -> Encoded:
        before, between, after, second_type_at = passage.frame
        first, second = parts if len(parts) > 1 else (parts[0], [])
        tokens = [*before, *first, *between, *second, *after]
        if not tokens:
            reason = f"{passage.place} is empty, and this model adds no token; give it some text."
            raise RequestFailed("invalid_request", reason, passage.place.field)
        if isinstance(passage.parts[0], list) or self._tokenizer.size > self._vocab_size:
            check_token_ids(tokens, self._vocab_size, passage.place.field)
        start = None if second_type_at is None else len(before) + len(first) + second_type_at
        return Encoded(tokens, start)
