"""Editing logits, and choosing and scoring tokens. The reference takes one row at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batchmill.kernels.interface import NO_TOKEN, KernelSpec

NO_MASK = -1
LARGEST = torch.finfo(torch.float32).max


def mask_words(width: int) -> int:
    return -(-width // 32)


class LogitEdits(NamedTuple):
    """What to do to each of R rows of logits: add its biases, penalize what it has seen, and then
    ban what its mask lacks. Every operation is exactly rounded.

    A row's entries are consecutive: its biases, then its seen tokens. Neither kind repeats an id.
    """

    ids: Tensor  # int32 [entries]
    amounts: Tensor  # float32 [entries]: added to a biased token, subtracted from a seen one
    masks: Tensor  # int32 [masks, at least `mask_words`]: token t is bit t % 32 of word t // 32
    start: Tensor  # int32 [R]: the row's first entry
    biases: Tensor  # int32 [R]: how many it has
    seen: Tensor  # int32 [R]: how many it has; their logits end within ±LARGEST
    divisor: Tensor  # float32 [R]: first divides a seen logit if positive, else multiplies it
    allowed: Tensor  # int32 [R]: its mask, or NO_MASK
    asides: Tensor  # int32 [R]: a mask of tokens that pass if no logit is higher, or NO_MASK


class SamplingTensors(NamedTuple):
    """How to draw from each of R rows of logits. All [R]; top_k is int32, the rest float32.

    The filters apply in this order, each to the renormalized remainder. Each keeps the likeliest
    token, and every token that ties with one it keeps.
    """

    temperature: Tensor  # positive
    min_p: Tensor  # 0: off
    top_k: Tensor  # 0: off
    top_p: Tensor  # 1: off
    max_surprise: Tensor  # Mirostat's μ, in bits; infinity: off
    uniform: Tensor  # in [0, 1): picks from the cumulative distribution, in the order of ids


class LogprobsTensors(NamedTuple):
    """Log-probabilities over all of a row's logits."""

    logprobs: Tensor  # float32 [R]; NaN for a row that is not finite
    top_ids: Tensor  # int32 [R, top], among the real tokens; best first, lower id on a tie
    top_logprobs: Tensor  # float32 [R, top]


class SamplingKernel(Protocol):
    """Works on float32 logits [R, V]. Only ids below `SamplerSpec.tokens` are chosen."""

    def edit(self, logits: Tensor, edits: LogitEdits) -> None:
        """In place."""

    def best(self, logits: Tensor) -> Tensor:
        """int32 [R]: the likeliest token, the lower id on a tie. NO_TOKEN if any of the row's V
        logits is not finite."""

    def draw(self, logits: Tensor, params: SamplingTensors) -> tuple[Tensor, Tensor]:
        """A token for each row, int32 [R], and its surprise in bits after the filters, float32.

        -inf bans a token. A row with NaN or +inf among the real tokens, or with all of them
        banned, gives NO_TOKEN.
        """

    def score(self, logits: Tensor, targets: Tensor, top: int) -> LogprobsTensors:
        """Score `targets`, int32 [R] below V, and list the `top` likeliest tokens."""


@dataclass(frozen=True)
class SamplerSpec(KernelSpec[SamplingKernel]):
    tokens: int  # the ids that the tokenizer knows
    width: int  # the logits in a row, which may be more

    def label(self) -> str:
        return f"sampler {self.tokens} of {self.width}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> SamplingKernel:
        return ReferenceSampler(self.tokens)


class ReferenceSampler:
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    def edit(self, logits: Tensor, edits: LogitEdits) -> None:
        for row, values in enumerate(logits):
            _adjust(values, edits, row)
            if edits.allowed[row] != NO_MASK:
                kept = _unpack(edits.masks[edits.allowed[row]], len(values))
                if edits.asides[row] != NO_MASK:
                    asides = _unpack(edits.masks[edits.asides[row]], len(values))
                    kept |= asides & (values >= values.max())
                values.masked_fill_(~kept, -math.inf)

    def best(self, logits: Tensor) -> Tensor:
        best = logits[:, : self._tokens].argmax(1)
        return best.where(logits.isfinite().all(1), NO_TOKEN).int()

    def draw(self, logits: Tensor, params: SamplingTensors) -> tuple[Tensor, Tensor]:
        rows = logits[:, : self._tokens].cpu()
        settings = (column.tolist() for column in params)
        tokens, surprises = zip(*map(_draw, rows, *settings), strict=True)
        return logits.new_tensor(tokens, dtype=torch.int32), logits.new_tensor(surprises)

    def score(self, logits: Tensor, targets: Tensor, top: int) -> LogprobsTensors:
        logprobs = torch.stack([row.double().log_softmax(0).float() for row in logits])
        logprobs = logprobs.where(logits.isfinite().all(1, keepdim=True), torch.nan)
        top_ids = logits[:, : self._tokens].argsort(dim=1, descending=True, stable=True)[:, :top]
        chosen = logprobs.gather(1, targets.long()[:, None])[:, 0]
        return LogprobsTensors(chosen, top_ids.int(), logprobs.gather(1, top_ids))


def _adjust(logits: Tensor, edits: LogitEdits, row: int) -> None:
    start, divisor = int(edits.start[row]), edits.divisor[row]
    biases = slice(start, start + int(edits.biases[row]))
    seen = slice(biases.stop, biases.stop + int(edits.seen[row]))
    logits[edits.ids[biases]] += edits.amounts[biases]
    values = logits[edits.ids[seen]]
    values = torch.where(values > 0, values / divisor, values * divisor) - edits.amounts[seen]
    logits[edits.ids[seen]] = values.clamp(-LARGEST, LARGEST)


def _unpack(mask: Tensor, width: int) -> Tensor:
    bits = mask[:, None] >> torch.arange(32, dtype=torch.int32, device=mask.device) & 1
    return bits.flatten()[:width].bool()


def _draw(
    logits: Tensor,
    temperature: float,
    min_p: float,
    top_k: int,
    top_p: float,
    max_surprise: float,
    uniform: float,
) -> tuple[int, float]:
    if not logits.max().isfinite():
        return NO_TOKEN, math.nan
    odds = ((logits.double() - logits.max()) / temperature).exp()  # the best token's are 1

    def keep_from(least: float | Tensor) -> None:
        odds[odds < min(float(least), 1.0)] = 0

    keep_from(min_p)
    if 0 < top_k < len(odds):
        keep_from(odds.topk(top_k).values[-1])
    if top_p < 1:
        ranked = odds.sort(descending=True).values
        keep_from(ranked[(ranked.cumsum(0) < top_p * ranked.sum()).sum()])
    keep_from(odds.sum() * 2.0 ** -max(max_surprise, 0.0))

    cumulative = odds.cumsum(0)
    token = int((cumulative <= uniform * cumulative[-1]).sum())
    return token, -math.log2(odds[token] / cumulative[-1])
