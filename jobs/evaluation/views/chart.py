"""The geometry of the chart of one score over a suite's runs."""

import math
from typing import NamedTuple

from batchmill.jobs.evaluation.reports import history, wording
from batchmill.jobs.evaluation.reports.report import RunReport
from batchmill.jobs.evaluation.reports.statistics import is_loss

WIDTH, HEIGHT = 320, 150
LEFT, RIGHT, TOP, BOTTOM = 52, 312, 10, 124
_MARGIN, _DODGE = 22, 5


class Point(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    label: str


class Chart(NamedTuple):
    task: str
    metric: str
    lines: list[list[Point]]  # one for each of the report's models
    ticks: list[tuple[float, str]]
    first: str  # when the earliest run began, if there are several


def chart(report: RunReport, task: str, metric: str) -> Chart | None:
    now = report.as_past()
    runs = [run for run in [*report.history, now] if task in run.digests]
    places = {run.id: place for place, run in enumerate(runs)}
    series = {
        result.model: [
            (run, score)
            for run, past in history.series(runs, now, result)
            if past.is_answered and (score := past.scores.get(metric))
        ]
        for result in report.results
        if result.task == task
    }
    scores = [score for line in series.values() for _, score in line]
    values = [value for s in scores for value in (s.value, s.low, s.high) if value is not None]
    if not values:
        return None
    levels = _round_levels(min(values), max(values), math.inf if is_loss(metric) else 1)
    step = (RIGHT - LEFT - 2 * _MARGIN) / max(len(runs) - 1, 1)
    start = LEFT + _MARGIN if len(runs) > 1 else (LEFT + RIGHT) / 2
    dodge = min(_DODGE, min(step, 2 * _MARGIN) / (len(series) + 1))

    def height(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    lines = [
        [
            Point(
                round(start + step * places[run.id] + dodge * (n - (len(series) - 1) / 2), 1),
                height(score.value),
                height(score.value if score.low is None else score.low),
                height(score.value if score.high is None else score.high),
                f"{model}, {run.id}: {wording.score(metric, score)}",
            )
            for run, score in line
        ]
        for n, (model, line) in enumerate(series.items())
    ]
    ticks = [(height(y), f"{y:.4g}" if is_loss(metric) else f"{100 * y:.4g}%") for y in levels]
    first = wording.timestamp(runs[0].created_at) if len(runs) > 1 else ""
    return Chart(task, metric, lines, ticks, first)


def _round_levels(low: float, high: float, ceiling: float) -> list[float]:
    """Two to five round numbers, from at most `low` to at least `high`."""
    span = max(high - low, abs(high) / 100) or 1  # or neighbouring levels would read alike
    unit = 10.0 ** math.floor(math.log10(span / 3))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if span / (unit * factor) <= 3)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return [min(n * step, ceiling) for n in range(first, last + 1)]
