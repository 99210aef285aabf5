"""Scores with their 95% intervals, and paired tests of a change in them."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from pydantic.dataclasses import dataclass

from batchmill.jobs.evaluation.suites.tasks import Measure

SIGNIFICANCE = 0.05
_LOSSES = ("perplexity", "bits_per_byte")  # every other metric is a share of right answers
_Z = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)
_LARGEST_EXPONENT = 300


@dataclass(frozen=True)
class Score:
    value: float
    low: float | None  # one item gives no interval for a loss
    high: float | None


def is_loss(metric: str) -> bool:
    """Whether less is better. A loss changes by a fraction of itself, and a share by points."""
    return metric in _LOSSES


def score(metric: str, measures: Sequence[Measure]) -> Score | None:
    if not any(weight for _, weight in measures):
        return None
    mean, influences = _ratio(measures)
    if not is_loss(metric):
        return _wilson(mean, _effective_count(measures, mean, influences))
    margin, _ = _t_test(mean, influences)
    if margin is None:
        return Score(_shown(metric, mean), None, None)
    return Score(*(_shown(metric, max(mean + shift, 0)) for shift in (0, -margin, margin)))


def change(
    metric: str, before: Sequence[Measure], after: Sequence[Measure]
) -> tuple[Score, float] | None:
    """The change over pairs of items, and its two-sided p-value."""
    if not all(any(weight for _, weight in side) for side in (before, after)):
        return None
    if not is_loss(metric):
        differences = [new.total - old.total for old, new in zip(before, after, strict=True)]
        return (_mcnemar if _is_binary([*before, *after]) else _paired_shares)(differences)
    (old_mean, old), (new_mean, new) = _ratio(before), _ratio(after)
    influences = [late - early for early, late in zip(old, new, strict=True)]
    margin, p_value = _t_test(new_mean - old_mean, influences)

    def relative(mean: float) -> float:
        base = max(_shown(metric, old_mean), 1e-12)
        return (_shown(metric, max(mean, 0)) - _shown(metric, old_mean)) / base

    if margin is None:
        return Score(relative(new_mean), None, None), p_value
    return Score(*(relative(new_mean + shift) for shift in (0, -margin, margin))), p_value


def _shown(metric: str, mean: float) -> float:
    return math.exp(min(mean, _LARGEST_EXPONENT)) if metric == "perplexity" else mean


def _ratio(measures: Sequence[Measure]) -> tuple[float, list[float]]:
    """The weighted mean, and how far each item pulls it (the delta method)."""
    weight = math.fsum(item.weight for item in measures)
    mean = math.fsum(item.total for item in measures) / weight
    return mean, [(item.total - mean * item.weight) / weight for item in measures]


def _t_test(mean: float, influences: Sequence[float]) -> tuple[float | None, float]:
    """The interval's half-width, and the p-value against a mean of zero."""
    from scipy.special import stdtr, stdtrit

    freedom = len(influences) - 1
    if not freedom:
        return None, 1.0
    error = math.sqrt(math.fsum(pull * pull for pull in influences) * len(influences) / freedom)
    if not error:
        return 0.0, float(not mean)
    margin = error * float(stdtrit(freedom, 1 - SIGNIFICANCE / 2))
    return margin, 2 * float(stdtr(freedom, -abs(mean) / error))


def _is_binary(measures: Sequence[Measure]) -> bool:
    return all(total in (0, 1) for total, _ in measures)


def _effective_count(measures: Sequence[Measure], mean: float, influences: list[float]) -> float:
    """How many right-or-wrong items would be as precise as these, whose values are shares.

    Their variance is itself an estimate, so the count is Korn and Graubard's, which t reduces.
    """
    if _is_binary(measures) or len(set(measures)) == 1:
        return len(measures)
    margin, _ = _t_test(mean, influences)
    assert margin
    return max(mean * (1 - mean) * (_Z / margin) ** 2, len(measures))


def _paired_shares(differences: Sequence[float]) -> tuple[Score, float]:
    """The paired t-test. Alone it would trust a few equal moves, so p is at least the chance that
    all the items that moved went one way."""
    mean, influences = _ratio([Measure(difference) for difference in differences])
    margin, p_value = _t_test(mean, influences)
    p_value = max(p_value, min(2.0 ** (1 - sum(map(bool, differences))), 1))
    if margin is None:
        return Score(mean, None, None), p_value
    return Score(mean, max(mean - margin, -1), min(mean + margin, 1)), p_value


def _wilson(share: float, count: float) -> Score:
    pull = _Z * _Z / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull * pull / 4) / (1 + pull)
    return Score(share, min(max(centre - margin, 0), share), max(min(centre + margin, 1), share))


def _mcnemar(differences: Sequence[float]) -> tuple[Score, float]:
    """The exact test, with Bonett and Price's interval, which holds up when few items flip."""
    from scipy.special import bdtr

    count, gained, lost = len(differences), differences.count(1), differences.count(-1)
    p_value = min(2 * float(bdtr(min(gained, lost), gained + lost, 0.5)), 1)
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    low, high = max(up - down - margin, -1), min(up - down + margin, 1)
    return Score((gained - lost) / count, low, high), p_value
