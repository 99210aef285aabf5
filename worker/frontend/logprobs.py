"""Log-probabilities in each endpoint's shape. A scoring job has a hundred thousand a second to
write, so whatever depends on a token alone is looked up."""

import codecs
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from batchmill.worker.engine.request import TokenScore
from batchmill.worker.models.tokenizer import PerToken, Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE


def _all_finite(scores: Sequence[TokenScore]) -> Sequence[TokenScore]:
    if math.isfinite(sum([sum(tops, logprob) for logprob, _, tops in scores])):
        return scores
    return [TokenScore(_finite(own), ids, list(map(_finite, tops))) for own, ids, tops in scores]


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = tokenizer.token_bytes
        self._labels = PerToken(self._label)

    def for_chat(self, tokens: list[int], scores: Sequence[TokenScore]) -> dict[str, Any]:
        content = [
            self._entry(token, logprob) | {"top_logprobs": list(map(self._entry, ids, tops))}
            for token, (logprob, ids, tops) in zip(tokens, _all_finite(scores), strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: list[int], scores: Sequence[TokenScore], offsets: list[int]
    ) -> dict[str, Any]:
        """An echo has one more token than scores: nothing predicts the first."""
        scores = _all_finite(scores)
        unscored = [None] * (len(tokens) - len(scores))
        label_of = self._labels
        labels = list(map(label_of.__getitem__, tokens))
        alternatives = []
        for label, (logprob, ids, tops) in zip(labels[len(unscored) :], scores, strict=True):
            if len(ids) == 1:
                likeliest = {label_of[ids[0]]: tops[0]}
            else:
                likeliest = {}
                for other, top in zip(ids, tops, strict=True):
                    likeliest.setdefault(label_of[other], top)
            likeliest.setdefault(label, logprob)
            alternatives.append(likeliest)
        return {
            "tokens": labels,
            "token_logprobs": [*unscored, *[score[0] for score in scores]],
            "top_logprobs": [*unscored, *alternatives],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._labels[token], "logprob": logprob, "bytes": list(self._bytes[token])}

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
