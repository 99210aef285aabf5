"""Figures and findings in words, the same in a terminal, a page and a webhook."""

from datetime import UTC, datetime

from batchmill.jobs.evaluation.reports.report import Comparison, MetricChange, Result, Score
from batchmill.jobs.evaluation.reports.statistics import is_loss


def figure(metric: str, value: float) -> str:
    if not is_loss(metric):
        return f"{value:.1%}"
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:#.4g}"


def interval(metric: str, score: Score) -> str:
    if score.low is None or score.high is None:
        return ""
    return f"{figure(metric, score.low)} to {figure(metric, score.high)}"


def score(metric: str, it: Score | None) -> str:
    if it is None:
        return "-"
    span = interval(metric, it)
    return figure(metric, it.value) + (f" ({span})" if span else "")


def difference(metric: str, value: float) -> str:
    return _signed(value) + ("%" if is_loss(metric) else " points")


def difference_interval(change: Score) -> str:
    if change.low is None or change.high is None:
        return ""
    return f"{_signed(change.low)} to {_signed(change.high)}"


def chance(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC"


def against(it: Comparison, own_run: str | None) -> str:
    """The baseline, by as much of its name as sets it apart."""
    if it.baseline_run == own_run:
        return it.baseline_model
    return it.baseline_run + ("" if it.baseline_model == it.model else f":{it.baseline_model}")


def notes(it: Comparison) -> list[str]:
    left_out = f"The test leaves out {it.unpaired:,} items that are new, or failed on either side."
    return [*it.flags.values(), *[left_out] * bool(it.unpaired)]


def describe_change(metric: str, it: MetricChange, threshold: float) -> str:
    doubt = "" if it.verdict == "regressed" else ", but chance could explain it"
    return (
        f"{metric} went from {figure(metric, it.before)} to {figure(metric, it.after)} "
        f"({difference(metric, it.change.value)}, {chance(it.p_value)}), past the threshold of "
        f"{threshold:g}{doubt}."
    )


def describe_failures(result: Result) -> str:
    causes = " ".join(f"{it.count:,} {code}: {it.message}" for code, it in result.failures.items())
    counts = f"{result.failed:,} of {result.items:,} requests failed"
    return f"{result.model} on {result.task}: {counts}. {causes}"


def _signed(fraction: float) -> str:
    return f"{100 * fraction:+,.1f}" if abs(fraction) < 1e4 else f"{100 * fraction:+.2g}"
