"""Remembers the tokens of words, as the library takes a microsecond a token even for known ones.

A word here is all that lies between two cuts, and a cut is a space that follows no whitespace.
Only tokenizers that provably treat the two sides of each cut apart get a cache.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, islice
from operator import itemgetter
from typing import Any, NamedTuple

from batchmill.worker.tokenizing.stages import steps_of
from batchmill.worker.tokenizing.token_table import TokenTable

_MAX_WORDS = 1 << 17  # about 20 MB
_MAX_WORD_BYTES = 32  # a longer one seldom comes again
_ID_BYTES = array("I").itemsize
_CUT = re.compile(r" (?<=\S )")

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# In these, as in ByteLevel's own, a match starts at each cut, and none looks across one.
SAFE_PATTERNS = {
    "Llama 3": rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",
    "Qwen2": rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",
    "Qwen3.5": rf"{_SUFFIXES}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIXES}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIXES}?"
    rf"|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}",
    "Tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",
}


class Lookup(NamedTuple):
    """What the cache knows of a text, and the `query` that the library must tokenize."""

    query: str  # the first word, which has no space before it, and the unknown ones
    first: str = ""
    unknown: Sequence[str] = ()
    gaps: Sequence[int] = ()  # their places in `known`
    known: list[Any] | None = None  # the packed ids of each later word


class WordCache:
    def __init__(self, token_bytes: TokenTable, size: int) -> None:
        self._token_bytes = token_bytes
        self._ids = list(range(size))  # prompts that share these objects take a fifth of the memory
        self._words: dict[str, bytes] = {}  # the packed ids of each word, with its space

    def look_up(self, text: str) -> Lookup:
        first, *words = _CUT.split(text)
        known = list(map(self._words.get, words))
        gaps = [at for at, ids in enumerate(known) if ids is None]
        unknown = [words[at] for at in gaps]
        return Lookup(" ".join([first, *unknown]), first, unknown, gaps, known)

    def complete(self, lookup: Lookup, ids: list[int]) -> list[int] | None:
        """The text's ids, given the query's. None if those do not spell the query, as after a
        normalizer's change, and so cannot be dealt out to its words."""
        query, first, unknown, gaps, known = lookup
        assert known is not None
        pieces = self._token_bytes.take(ids)
        if b"".join(pieces) != query.encode() or max(ids, default=0) >= len(self._ids):
            return None
        if len(self._words) >= _MAX_WORDS:  # the commonest words came first
            self._words = dict(islice(self._words.items(), _MAX_WORDS * 3 // 4))
        sizes = [len(word.encode()) for word in unknown]
        word_ends = accumulate([1 + size for size in sizes], initial=len(first.encode()))
        token_ends = list(accumulate(map(len, pieces)))
        cuts = [_ID_BYTES * bisect_right(token_ends, end) for end in word_ends]
        packed, words = array("I", ids).tobytes(), self._words
        for at, word, size, start, end in zip(gaps, unknown, sizes, cuts, cuts[1:], strict=False):
            known[at] = own = packed[start:end]
            if size <= _MAX_WORD_BYTES:
                words[word] = own
        whole = array("I", packed[: cuts[0]] + b"".join(known))
        return list(itemgetter(*whole)(self._ids)) if len(whole) > 1 else whole.tolist()


def keeps_words_apart(backend: Any) -> bool:
    """Whether a text's tokens are always those of its words, one after another."""
    *splits, last = steps_of(backend.pre_tokenizer) or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    patterns = [step for step in splits if step["type"] != "Digits"]
    added = backend.get_added_tokens_decoder().values()
    return (
        bool(patterns or last["use_regex"])
        and all(map(_is_safe_split, patterns))
        and all(step["type"] == "NFC" for step in steps_of(backend.normalizer))
        and not any(t.lstrip or t.rstrip or t.single_word or _CUT.search(t.content) for t in added)
        and not getattr(backend.model, "dropout", None)
    )


def _is_safe_split(step: dict[str, Any]) -> bool:
    is_isolating = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return is_isolating and step["pattern"].get("Regex") in SAFE_PATTERNS.values()
