"""pass@k against enumeration, and its intervals and tests against scipy and simulation."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.reports.statistics import change, score
from batchmill.jobs.evaluation.suites.generation import pass_at
from batchmill.jobs.evaluation.suites.tasks import Measure
from testkit.evaluating import DOUBLING, evaluate, write_suite

SAMPLED = DOUBLING + "samples = 5\npass_at = [5, 1, 2]"


def sampler(right):
    """Gets `right[n]` of the samples of item n right, and those last."""

    def reply(request):
        assert (request["n"], request["temperature"]) == (5, 1)
        n = int(request["prompt"].split()[-2])
        return ["-1"] * (5 - right[n]) + [str(2 * n)] * right[n]

    return reply


def enumerated(k, right):
    return np.mean([any(draw) for draw in combinations(np.arange(5) < right, k)])


def measures(values):
    return [Measure(float(value)) for value in values]


@pytest.mark.parametrize(("k", "samples"), [(1, 1), (1, 8), (3, 8), (8, 8), (100, 128)])
def test_the_estimate_is_unbiased(k, samples):
    for chance in (0.01, 0.3, 0.9):
        weights = stats.binom.pmf(range(samples + 1), samples, chance)
        expected = sum(weight * pass_at(k, samples, n) for n, weight in enumerate(weights))
        assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_a_run_reports_each_k_and_tests_its_change(client, tmp_path):
    random, suite = np.random.default_rng(0), write_suite(tmp_path, SAMPLED)
    before = random.integers(0, 6, 40)
    after = random.binomial(before, 0.7)
    evaluate(client, suite, sampler(before))
    report = evaluate(client, suite, sampler(after))
    (result,), (comparison,) = report.results, report.comparisons
    assert (list(result.scores), report.verdict) == (["pass@1", "pass@2", "pass@5"], "regressed")
    for k in (1, 2):
        old, new = (np.array([enumerated(k, n) for n in side]) for side in (before, after))
        expected, found = stats.ttest_rel(new, old), comparison.metrics[f"pass@{k}"]
        assert result.scores[f"pass@{k}"].value == pytest.approx(new.mean())
        assert found.p_value == pytest.approx(expected.pvalue)
        assert (found.change.low, found.change.high) == pytest.approx(
            expected.confidence_interval()
        )

    solved, lost = int((after > 0).sum()), int(((before > 0) & (after == 0)).sum())
    wilson = stats.binomtest(solved, 40).proportion_ci(method="wilson")
    assert (result.scores["pass@5"].low, result.scores["pass@5"].high) == pytest.approx(wilson)
    assert comparison.metrics["pass@5"].p_value == pytest.approx(stats.binomtest(0, lost).pvalue)
    outcomes = runs.find(client.store, report.id).outcomes("main", "double")
    assert [sum(it.is_right for it in item.samples) for item in outcomes] == list(after)


@pytest.mark.parametrize(("a", "b"), [(2, 2), (0.3, 2), (5, 0.5)])
def test_the_intervals_cover_the_truth_about_95_times_in_100(a, b):
    random, covered, truth = np.random.default_rng(1), np.zeros(2), a / (a + b)
    for _ in range(600):
        chances = random.beta(a, b, 50)
        old, new = (measures(random.binomial(8, chances * scale) / 8) for scale in (1, 0.8))
        found, (drop, _) = score("pass@1", old), change("pass@1", old, new)
        covered += [found.low <= truth <= found.high, drop.low <= -0.2 * truth <= drop.high]
    assert covered / 600 == pytest.approx(0.95, abs=0.03)


def test_a_few_equal_moves_are_not_beyond_chance():
    assert change("pass@1", measures([0.5] * 3), measures([0.25] * 3))[1] == 0.25
    assert change("pass@1", measures([0.5] * 3), measures([0.5] * 3))[1] == 1
    for values in ([0.5], [0.5] * 9, [0.1] * 3):
        found = score("pass@1", measures(values))
        assert 0 <= found.low < found.value < found.high < 1


def test_a_change_of_metric_is_inconclusive_and_says_so(client, tmp_path):
    evaluate(client, write_suite(tmp_path))
    report = evaluate(client, write_suite(tmp_path, SAMPLED), sampler([5] * 40))
    assert report.verdict == "inconclusive"
    assert "by pass@1, pass@2, pass@5, and its baseline by accuracy" in report.reasons[0]
