"""Choosing and scoring tokens, one row of logits at a time."""

import math

import torch
from torch import Tensor

from batchmill.kernels.interface import NO_TOKEN, Draws, Scores


class ReferenceSampler:
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    def best(self, logits: Tensor) -> Tensor:
        best = logits[:, : self._tokens].argmax(1)
        return best.where(logits.isfinite().all(1), NO_TOKEN).int()

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        rows = logits[:, : self._tokens].cpu()
        settings = (column.tolist() for column in draws)
        tokens, surprises = zip(*map(_draw, rows, *settings), strict=True)
        return logits.new_tensor(tokens, dtype=torch.int32), logits.new_tensor(surprises)

    def score(self, logits: Tensor, targets: Tensor, top: int) -> Scores:
        logprobs = torch.stack([row.double().log_softmax(0).float() for row in logits])
        logprobs = logprobs.where(logits.isfinite().all(1, keepdim=True), torch.nan)
        top_ids = logits[:, : self._tokens].argsort(dim=1, descending=True, stable=True)[:, :top]
        chosen = logprobs.gather(1, targets.long()[:, None])[:, 0]
        return Scores(chosen, top_ids.int(), logprobs.gather(1, top_ids))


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
