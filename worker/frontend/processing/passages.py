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
_LONG_TOKEN_LENGTH = 6  # few texts have so many characters a token
_TOKENS_OF_A_CUT = 128  # more than a cut through a word changes: WordPiece reads 100 characters


class Passage(NamedTuple):
    """The input of one engine request."""

    parts: Sequence[str | list[int]]  # one, or a pair
    frame: Frame
    field: str  # the request's field to blame
    ending: Sequence[int] = ()  # the last tokens of a single part, which truncation keeps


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
        encoded = []
        for index, passage in enumerate(passages):
            is_listed = len(passages) > 1 and passage.field == passages[0].field
            name = f"'{passage.field}[{index}]'" if is_listed else f"A text of '{passage.field}'"
            parts = []
            for part in passage.parts:
                if isinstance(part, str) and part not in known:
                    known[part] = self._tokens_of(part, tokenized)
                parts.append(known[part] if isinstance(part, str) else part)
            encoded.append(self._framed(self._fitted(request, passage, parts, name), passage, name))
        return encoded

    def _tokens_of(self, text: str, tokenized: Tokenized) -> list[int]:
        """All of a text's tokens, or more than the model reads. Tokenizing takes 100 bytes a
        character, so a text that is nearly all blanks is not followed to its end."""
        length = self._head
        while True:
            head = Text(text[:length], False)
            tokens = tokenized.get(head) or self._tokenizer.encode(*head)
            if length >= len(text) or len(tokens) > self._enough_tokens:
                return tokens
            if length > max(_TOKENIZED_AHEAD * 16, 8 * self._head):
                raise RequestFailed(
                    "context_length_exceeded",
                    f"A text has only {len(tokens)} tokens in its first {length:,} characters, "
                    "and no more of it is read. Remove its blanks or its very long words.",
                )
            length *= 2

    def _fitted(
        self, request: PoolingRequest, passage: Passage, parts: list[list[int]], name: str
    ) -> list[list[int]]:
        wanted = request.truncate_prompt_tokens
        limit = min(wanted, self._max_length) if wanted and wanted > 0 else self._max_length
        room, length = limit - passage.frame.size, sum(map(len, parts))
        if length <= room:
            return parts
        if wanted is None:
            is_whole = max(map(len, parts)) <= self._enough_tokens
            size = length + passage.frame.size if is_whole else f"over {self._enough_tokens}"
            raise RequestFailed(
                "context_length_exceeded",
                f"{name} comes to {size} tokens, and this model reads at most {limit}. Shorten "
                "it, or set 'truncate_prompt_tokens' to -1 to keep its start.",
                passage.field,
            )
        if room < len(passage.ending) + len(parts):
            fixed = passage.frame.size + len(passage.ending)
            reason = f"{limit} tokens leave no room for text beside this model's {fixed} own."
            raise RequestFailed("invalid_request", reason, "truncate_prompt_tokens")
        if len(parts) == 1:
            return [[*parts[0][: room - len(passage.ending)], *passage.ending]]
        # As transformers' `longest_first`: the shorter keeps up to half, and the longer the rest.
        first, second = parts
        shorter = min(len(first), len(second), room // 2)
        kept = room - shorter if len(first) > len(second) else shorter
        return [first[:kept], second[: room - kept]]

    def _framed(self, parts: list[list[int]], passage: Passage, name: str) -> Encoded:
        before, between, after, second_type_at = passage.frame
        first, second = parts if len(parts) > 1 else (parts[0], [])
        tokens = [*before, *first, *between, *second, *after]
        if not tokens:
            reason = f"{name} is empty, and this model adds no token; give it some text."
            raise RequestFailed("invalid_request", reason, passage.field)
        if isinstance(passage.parts[0], list) or self._tokenizer.size > self._vocab_size:
            check_token_ids(tokens, self._vocab_size, passage.field)
        start = None if second_type_at is None else len(before) + len(first) + second_type_at
        return Encoded(tokens, start)
