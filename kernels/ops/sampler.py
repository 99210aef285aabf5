"""Choosing and scoring tokens. The reference takes one row of logits at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batchmill.kernels.interface import NO_TOKEN, KernelSpec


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
