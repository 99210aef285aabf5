"""A label's tokens where it meets the prompt: those that the two would have as one text."""

import unicodedata
from collections.abc import Sequence

from batchmill.worker.frontend.processing.labels.tree import Tokens, shared_length
from batchmill.worker.tokenizing.tokenizer import Tokenizer

TAIL_TOKENS = 4  # of a prompt, which are tokenized again with each label
_OPENERS = "\"'`([{“«‘"  # noqa: RUF001


def takes_space(tokenizer: Tokenizer, tail: Tokens) -> bool:
    """Whether a word that goes on from this text would have a space before it."""
    last = _text_of(tokenizer, tail)[-1:]
    if tail[-1] in tokenizer.added or not last.strip() or last in _OPENERS:
        return False
    return unicodedata.east_asian_width(last) not in ("W", "F")


def continuations(
    tokenizer: Tokenizer, tail: Tokens, texts: Sequence[str]
) -> tuple[int, list[Tokens]]:
    """How many of the tail's last tokens to take off, and the tokens in their place for each text.

    A space that ends a prompt, for one, belongs to the first token of the next word.
    """

    def encode(text: str) -> Tokens:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    start = _text_of(tokenizer, tail)
    alone = encode(start)
    joins = []
    for text in texts:
        joined = encode(start + text)
        kept = shared_length(alone, joined)
        merged = len(alone) - kept
        if merged < len(tail) and tail[len(tail) - merged :] == alone[kept:]:
            joins.append((merged, joined[kept:]))
        else:  # the prompt has other tokens than its text would get, or none to spare
            joins.append((0, encode(text)))
    dropped = max(merged for merged, _ in joins)
    first = len(tail) - dropped
    return dropped, [tail[first : len(tail) - merged] + tokens for merged, tokens in joins]


def first_token(tokenizer: Tokenizer, text: str) -> Tokens:
    """The token with which `text` starts within a line, and so without SentencePiece's space."""
    digit, joined = (tuple(tokenizer.encode(each, False)) for each in ("1", f"1{text}"))
    return joined[shared_length(digit, joined) :][:1]


def _text_of(tokenizer: Tokenizer, tokens: Tokens) -> str:
    return b"".join(tokenizer.token_bytes.take(list(tokens))).decode(errors="ignore")
