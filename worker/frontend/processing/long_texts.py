"""Finds the end of a huge text without tokenizing it whole, which takes 100 bytes a character."""

import re

from batchmill.worker.tokenizing.tokenizer import Tokenizer

_PIECE = 1 << 14  # characters
_TOKENS_OF_A_CUT = 16  # more than a cut through a word or a special token adds
_CONTEXT = 1024  # characters before a cut, over which the tokenizer finds its way back
# Tokens in a run like "xxxx…" or "3141…" are counted off from its start. Leaving out a multiple of
# this, which most lengths of a token divide, moves none of them.
_PERIOD = 2**8 * 3**2 * 5 * 7
_LAST_WORD_END = re.compile(r".*\w(?=\W)", re.DOTALL)


def start_of_last(tokenizer: Tokenizer, text: str, tokens: int) -> int | None:
    """An offset in `text` with more than `tokens` tokens after it, if one is sure to exist."""
    for end in range(len(text), 0, -_PIECE):
        start = max(end - _PIECE, 0)
        tokens -= len(tokenizer.encode(text[start:end], False)) - _TOKENS_OF_A_CUT
        if tokens < 0:
            return start
    return None


def shortened(text: str, start: int) -> str:
    """A text that ends in the tokens that `text` has from `start` on, but for the first few."""
    word_end = _LAST_WORD_END.match(text, 0, start)
    word = word_end.end() if word_end else 0
    # Tokens do not reach across a word's end, so the cut comes before one. The word that follows
    # may itself be huge, and then loses its middle.
    cut, middle = max(word - _CONTEXT, 0), word + _CONTEXT
    rest = middle + max(start - _CONTEXT - middle, 0) // _PERIOD * _PERIOD
    if rest == middle or not _can_skip(text, middle, rest):
        return text[cut:]
    return text[cut:middle] + text[rest:]


def _can_skip(text: str, start: int, end: int) -> bool:
    """Whether a stretch can go. A run of digits, or a periodic one, must keep its start."""
    sample = text[end : end + _CONTEXT // 2]
    if text.find(sample, end + 1, end + _CONTEXT) >= 0:
        return text.startswith(text[start + _PERIOD : end + _CONTEXT], start)
    return not sample.isdigit() or text[start:end].isdigit()
