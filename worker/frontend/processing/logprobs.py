"""Log-probabilities in each endpoint's shape, written straight to JSON a few tokens at a time.

As Python objects, a large answer's would take ten times the memory of their text. A scoring job has
a hundred thousand a second to write, so whatever depends on a token alone is looked up.
"""

import codecs
import math
from collections.abc import Iterable, Iterator
from itertools import accumulate

import orjson

from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.tokenizing.token_table import TokenTable
from batchmill.worker.tokenizing.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_TOKENS_AT_ONCE = 512


def _finite(logprobs: list[float]) -> list[float]:
    if math.isfinite(sum(logprobs)):
        return logprobs
    return [logprob if math.isfinite(logprob) else IMPOSSIBLE for logprob in logprobs]


def _slices(tokens: list[int], scores: TokenLogprobs) -> Iterator[tuple[list[int], TokenLogprobs]]:
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        end = start + _TOKENS_AT_ONCE
        yield tokens[start:end], scores[start:end]


def _array(runs: Iterable[bytes]) -> bytes:
    """One JSON array, of runs of items that are JSON already."""
    return b"[%b]" % b",".join(runs)


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = tokenizer.token_bytes
        self._labels = TokenTable(self._label)
        self._entry_forms = TokenTable(self._entry_form)

    def for_chat(self, tokens: list[int], scores: TokenLogprobs) -> dict[str, object]:
        content = _array(self._chat_entries(*pair) for pair in _slices(tokens, scores))
        return {"content": orjson.Fragment(content), "refusal": None}

    def for_completion(
        self, tokens: list[int], scores: TokenLogprobs, offsets: list[int]
    ) -> dict[str, object]:
        """An echo has one more token than scores: nothing predicts the first."""
        unscored = [None] * (len(tokens) - len(scores))
        scored = _slices(tokens[len(unscored) :], scores)
        alternatives = [b"null"] * len(unscored) + [self._alternatives(*pair) for pair in scored]
        columns = {
            "tokens": orjson.dumps(self._labels.take(tokens)),
            "token_logprobs": orjson.dumps([*unscored, *_finite(scores.logprobs())]),
            "top_logprobs": _array(alternatives),
            "text_offset": orjson.dumps(offsets),
        }
        # The copy frees orjson's over-allocation.
        return {name: orjson.Fragment(bytes(memoryview(text))) for name, text in columns.items()}

    def for_prompt(
        self, tokens: list[int], scores: TokenLogprobs | None, width: int
    ) -> orjson.Fragment:
        """vLLM's `prompt_logprobs`: null for the first token, and then an object keyed by id."""
        scored = _slices(tokens[1:], (scores or TokenLogprobs()).narrowed(width))
        return orjson.Fragment(_array([b"null", *(self._ranked(*pair) for pair in scored)]))

    def _ranked(self, tokens: list[int], scores: TokenLogprobs) -> bytes:
        """The prompt's own token comes first."""
        rows: list[dict[int, dict[str, object]]] = [{} for _ in tokens]
        columns = [(tokens, scores.logprobs(), scores.ranks())]
        for at in range(scores.width):
            columns.append((scores.top_ids(at), scores.top_logprobs(at), [at + 1] * len(tokens)))
        for ids, logprobs, ranks in columns:
            cells = zip(rows, ids, _finite(logprobs), ranks, self._labels.take(ids), strict=True)
            for row, token, logprob, rank, label in cells:
                row[token] = {"logprob": logprob, "rank": rank, "decoded_token": label}
        return orjson.dumps(rows, option=orjson.OPT_NON_STR_KEYS)[1:-1]

    def _chat_entries(self, tokens: list[int], scores: TokenLogprobs) -> bytes:
        """One format string for all the entries, so that no Python runs for each."""
        width, stride = scores.width, 1 + scores.width
        ids, logprobs = tokens * stride, scores.logprobs() * stride
        ids[::stride], logprobs[::stride] = tokens, logprobs[: len(tokens)]
        for rank in range(width):
            ids[1 + rank :: stride] = scores.top_ids(rank)
            logprobs[1 + rank :: stride] = scores.top_logprobs(rank)
        # Each entry's form takes turns with what follows it, of which the last ends the token.
        closers = [b',"top_logprobs":[', *[b"},"] * (width - 1), b"}]},"]
        parts = [b""] * (2 * len(ids))
        parts[::2] = self._entry_forms.take(ids)
        parts[1::2] = (closers if width else [b',"top_logprobs":[]},']) * len(tokens)
        parts[-1] = parts[-1].removesuffix(b",")
        return b"".join(parts) % tuple(orjson.dumps(_finite(logprobs))[1:-1].split(b","))

    def _entry_form(self, token: int) -> bytes:
        """A token's entry, with %b for its number, and less its closing brace."""
        label = orjson.dumps(self._labels[token]).replace(b"%", b"%%")
        piece = orjson.dumps(list(self._bytes[token]))
        return b'{"token":%b,"logprob":%%b,"bytes":%b' % (label, piece)

    def _alternatives(self, tokens: list[int], scores: TokenLogprobs) -> bytes:
        """Each token's `top_logprobs`. Of two tokens with the same text, the likelier is kept."""
        columns = [(scores.top_ids(at), scores.top_logprobs(at)) for at in range(scores.width)]
        rows: list[dict[str, float]] = [{} for _ in tokens]
        for ids, logprobs in [*columns, (tokens, scores.logprobs())]:
            labels = self._labels.take(ids)
            for row, label, logprob in zip(rows, labels, _finite(logprobs), strict=True):
                row.setdefault(label, logprob)
        return orjson.dumps(rows)[1:-1]

    def _label(self, token: int) -> str:
        """A token's text. Parts of characters are spelt as OpenAI does, and stay distinct."""
        piece: bytes = self._bytes[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def text_offsets(pieces: list[bytes]) -> list[int]:
    """How many whole characters come before each piece, and last how many there are in all."""
    if b"".join(pieces).isascii():
        return list(accumulate(map(len, pieces), initial=0))
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offsets, length, is_split = [0], 0, False
    for piece in pieces:
        if is_split or not piece.isascii():
            length += len(decoder.decode(piece))
            is_split = bool(decoder.getstate()[0])
        else:
            length += len(piece)
        offsets.append(length)
    return offsets
