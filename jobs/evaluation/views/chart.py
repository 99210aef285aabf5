"""The geometry of the chart of one score over a suite's runs, or over a training run's steps."""

import math
from itertools import pairwise
from typing import NamedTuple

from batchmill.jobs.evaluation.reports import history, wording
from batchmill.jobs.evaluation.reports.report import PastRun, RunReport
from batchmill.jobs.evaluation.reports.statistics import is_loss

WIDTH, HEIGHT = 320, 150
LEFT, RIGHT, TOP, BOTTOM = 52, 312, 10, 124
_MARGIN, _DODGE = 22, 5
_LETTER_WIDTH, _MAX_LETTERS = 7, 16  # of a label on the horizontal axis


class Point(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    label: str
    is_now: bool


class Label(NamedTuple):
    x: float
    anchor: str
    text: str


class Chart(NamedTuple):
    task: str
    metric: str
    lines: list[list[Point]]  # one for each of the report's models
    ticks: list[tuple[float, str]]
    labels: list[Label]  # along the horizontal axis


def chart(report: RunReport, task: str, metric: str) -> Chart | None:
    now = report.as_past()
    runs = _charted(report, now, task)
    places = _places(runs, by_step=now.checkpoint is not None)
    series = {
        result.model: [
            (run, score)
            for run, past in history.series(runs, now, result)
            if (score := past.score(metric))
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
    dodge = min(_DODGE, min(step, 2 * _MARGIN) / (len(series) + 1))

    def height(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    lines = [
        [
            Point(
                round(places[run.id] + dodge * (n - (len(series) - 1) / 2), 1),
                height(score.value),
                height(score.value if score.low is None else score.low),
                height(score.value if score.high is None else score.high),
                f"{model}, {_name(run)}: {wording.score(metric, score)}",
                run is now,
            )
            for run, score in line
        ]
        for n, (model, line) in enumerate(series.items())
    ]
    ticks = [(height(y), f"{y:.4g}" if is_loss(metric) else f"{100 * y:.4g}%") for y in levels]
    labels = _step_labels(runs, places, now) if now.checkpoint else _time_labels(runs)
    return Chart(task, metric, lines, ticks, labels)


def _charted(report: RunReport, now: PastRun, task: str) -> list[PastRun]:
    """With a checkpoint, only the others of its pattern, and the latest scores of each."""
    runs = [run for run in [*report.history, now, *(report.later or ())] if task in run.digests]
    if not now.checkpoint:
        return runs
    by_address = {
        run.checkpoint.address: run
        for run in runs
        if run.checkpoint and run.checkpoint.each == now.checkpoint.each
        if run is now or any(result.is_answered for result in run.results)
    }
    return list(by_address.values())


def _places(runs: list[PastRun], by_step: bool) -> dict[str, float]:
    """Each run's x: in proportion to its step where the steps rise, and else evenly spaced."""
    if len(runs) < 2:
        return {run.id: (LEFT + RIGHT) / 2 for run in runs}
    steps = [step for run in runs if run.checkpoint and (step := run.checkpoint.step) is not None]
    if not by_step or len(steps) < len(runs) or any(a >= b for a, b in pairwise(steps)):
        steps = list(range(len(runs)))
    scale = (RIGHT - LEFT - 2 * _MARGIN) / (steps[-1] - steps[0])
    places = (LEFT + _MARGIN + scale * (step - steps[0]) for step in steps)
    return {run.id: round(x, 1) for run, x in zip(runs, places, strict=True)}


def _name(run: PastRun) -> str:
    return run.checkpoint.name if run.checkpoint else run.id


def _time_labels(runs: list[PastRun]) -> list[Label]:
    if len(runs) == 1:
        return [Label((LEFT + RIGHT) / 2, "middle", "this run")]
    first = wording.timestamp(runs[0].created_at)
    return [Label(LEFT, "start", first), Label(RIGHT, "end", "this run")]


def _step_labels(runs: list[PastRun], places: dict[str, float], now: PastRun) -> list[Label]:
    """As many as fit side by side, with this run's and those at the ends chosen first."""
    taken: list[tuple[float, float, str]] = []
    for run in [now, runs[0], runs[-1], *runs]:
        step = run.checkpoint.step if run.checkpoint else None
        text = _name(run)[-_MAX_LETTERS:] if step is None else f"{step:,}"
        half = _LETTER_WIDTH * (len(text) + 1) / 2
        x = min(places[run.id], WIDTH - half)
        if all(abs(x - other) >= half + others_half for other, others_half, _ in taken):
            taken.append((x, half, text))
    return [Label(x, "middle", text) for x, _, text in sorted(taken)]


def _round_levels(low: float, high: float, ceiling: float) -> list[float]:
    """Two to five round numbers, from at most `low` to at least `high`."""
    span = max(high - low, abs(high) / 100) or 1  # or neighbouring levels would read alike
    unit = 10.0 ** math.floor(math.log10(span / 3))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if span / (unit * factor) <= 3)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return [min(n * step, ceiling) for n in range(first, last + 1)]
