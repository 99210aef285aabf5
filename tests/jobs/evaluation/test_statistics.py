"""Against scipy.stats, and against the coverage that an interval claims."""

import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy import stats

from batchmill.jobs.evaluation.reports.statistics import Score, change, score
from batchmill.jobs.evaluation.suites.tasks import Measure


def measures(totals, weights=None):
    weights = np.ones(len(totals)) if weights is None else weights
    return [Measure(float(a), float(b)) for a, b in zip(totals, weights, strict=True)]


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 20), (7, 20), (20, 20), (999, 1000)])
def test_a_share_has_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    found = score("accuracy", measures(np.arange(count) < right))
    assert astuple(found) == pytest.approx((right / count, *expected))


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (1, 0), (6, 0), (5, 5), (30, 12), (2, 9)])
def test_flips_get_mcnemars_exact_test(lost, gained):
    before, after = [1] * lost + [0] * gained + [1] * 50, [0] * lost + [1] * gained + [1] * 50
    estimate, p_value = change("accuracy", measures(before), measures(after))
    assert p_value == pytest.approx(stats.binomtest(lost, lost + gained).pvalue if lost else 1)
    assert estimate.low < estimate.value == (gained - lost) / len(before) < estimate.high


def test_losses_of_equal_length_get_the_paired_t_test():
    before = np.random.default_rng(0).uniform(2, 4, 12)
    after = before + np.random.default_rng(1).normal(0.1, 0.2, 12)
    expected = stats.ttest_rel(after, before)
    estimate, p_value = change(
        "perplexity", *(measures(side * 9, [9] * 12) for side in (before, after))
    )
    assert p_value == pytest.approx(expected.pvalue)
    assert (estimate.low, estimate.high) == pytest.approx(np.expm1(expected.confidence_interval()))


def test_the_intervals_cover_the_truth_about_95_times_in_100():
    random, covered = np.random.default_rng(2), np.zeros(2)
    for _ in range(600):
        lengths = random.integers(5, 200, 60)
        loss = score("perplexity", measures(lengths * random.normal(3, 0.5, 60), lengths))
        moves = random.choice([-1, 0, 1], 60, p=[0.2, 0.7, 0.1])
        drop, _ = change("accuracy", measures(moves < 0), measures(moves > 0))
        covered += [loss.low <= math.exp(3) <= loss.high, drop.low <= -0.1 <= drop.high]
    assert covered / 600 == pytest.approx(0.95, abs=0.025)


def test_degenerate_losses_give_finite_figures():
    assert score("perplexity", []) is None
    assert score("perplexity", [Measure(6, 3)]) == Score(math.exp(2), None, None)
    same = measures([5, 7], [2, 3])
    assert change("perplexity", same, same) == (Score(0, 0, 0), 1)
    estimate, _ = change("perplexity", same, measures([19998, 9], [2, 3]))
    assert all(map(math.isfinite, astuple(estimate)))
