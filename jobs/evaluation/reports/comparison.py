"""One result against another, item by item, and the verdict that follows."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from batchmill.jobs.errors import BatchmillError, UsageError
from batchmill.jobs.evaluation.reports import report, statistics, wording
from batchmill.jobs.evaluation.reports.report import Comparison, Judged, Result, Verdict
from batchmill.jobs.evaluation.reports.runs import Outcome, Run

MAX_FLIPS = 50  # shown in each direction
_MAX_MOVED_LOSSES = 5  # nearly every loss moves, if any does
_MAX_TEXT = 1500
_ROUNDING = 1e-12

Pair = tuple[Outcome, Outcome]


class ModelRun(NamedTuple):
    run: Run
    model: str


def counterpart(
    model: str, models: Collection[str], others: Collection[str], earlier_name: str | None = None
) -> str | None:
    """The model among `others` that pairs with `model`: by name, or else the only one."""
    if named := next((name for name in (earlier_name, model) if name and name in others), None):
        return named
    return next(iter(others)) if len(models) == len(others) == 1 and not earlier_name else None


def compare_runs(
    before: Run,
    after: Run,
    before_model: str | None = None,
    after_model: str | None = None,
    threshold: float | None = None,
) -> Judged:
    """Compare two runs on every task that they share. A named model is the only one compared."""
    for side in (before.report, after.report):
        if not side.results:
            raise BatchmillError(f"{side.id} has no scores: {' '.join(side.reasons)}")
    old, new = _chosen(before, before_model), _chosen(after, after_model)
    renamed = {result.model: result.earlier_name for result in after.report.results}
    pairs = [(before_model or counterpart(it, new, old, renamed.get(it)), it) for it in new]
    tasks = [task for task in after.report.tasks if task in before.report.tasks]
    comparisons = [
        compare(ModelRun(before, baseline), ModelRun(after, model), task, threshold)
        for task in tasks
        for baseline, model in pairs
        if baseline
    ]
    if not comparisons:
        lack = "model; choose them as RUN:MODEL" if tasks else "task"
        raise UsageError(f"{before.report.id} and {after.report.id} have no common {lack}.")
    compared = {(c.model, c.task) for c in comparisons}
    results = [r for r in after.report.results if (r.model, r.task) in compared]
    judged = judge(results, comparisons, after.report.max_failed)
    alone = [model for baseline, model in pairs if not baseline]
    if alone := alone + sorted(before.report.tasks.keys() ^ after.report.tasks.keys()):
        judged.reasons.append(f"Not compared, as only one run has them: {', '.join(alone)}.")
    return judged


def judge(
    results: Sequence[Result],
    comparisons: list[Comparison],
    max_failed: float,
    doubts: Sequence[str] = (),
) -> Judged:
    """The worst comparison's verdict. Too many failed requests, or any doubt, rule out a pass."""
    unsound = (result for result in results if not is_sound(result, max_failed))
    doubts = [*doubts, *map(wording.describe_failures, unsound)]
    ranked = sorted(comparisons, key=lambda c: -report.VERDICTS.index(c.verdict))
    reasons = [f"{c.model} on {c.task}: {c.reason}" for c in ranked if c.reason]
    verdict = _worst([*(c.verdict for c in comparisons), "inconclusive" if doubts else "pass"])
    return Judged(verdict=verdict, reasons=doubts + reasons, comparisons=comparisons)


def is_sound(result: Result, max_failed: float) -> bool:
    return result.is_answered and result.failed / result.items <= max_failed


def compare(
    before: ModelRun, after: ModelRun, task: str, threshold: float | None = None
) -> Comparison:
    threshold = after.run.report.thresholds[task] if threshold is None else threshold
    items = after.run.outcomes(after.model, task)
    pairs = _pair(before.run.outcomes(before.model, task), items)
    changes = {metric: _change(metric, pairs, threshold) for metric in _common_metrics(pairs)}
    metrics = {metric: change for metric, change in changes.items() if change}
    verdict, reason = _worst(change.verdict for change in metrics.values()), None
    if verdict != "pass":
        metric = next(name for name, change in metrics.items() if change.verdict == verdict)
        reason = wording.describe_change(metric, metrics[metric], threshold)
    elif pairs and not changes:
        verdict = "inconclusive"
        was, now = (", ".join(side.measures) for side in pairs[0])
        reason = f"it is scored by {now}, and its baseline by {was}."
    elif not metrics or 2 * len(pairs) < len(items):
        verdict = "inconclusive"
        paired = len(pairs) if metrics else 0
        reason = f"only {paired} of {len(items)} items pair with the baseline's."
    old, new = before.run.report, after.run.report
    flipped, flips = _flips(pairs, list(metrics))
    return Comparison(
        model=after.model,
        task=task,
        baseline_run=old.id,
        baseline_model=before.model,
        threshold=threshold,
        paired=len(pairs),
        unpaired=len(items) - len(pairs),
        flags=wording.differences(old, before.model, new, after.model, task),
        metrics=metrics,
        flipped=flipped,
        flips=flips,
        verdict=verdict,
        reason=reason,
    )


def _chosen(run: Run, model: str | None) -> list[str]:
    if model and model not in run.report.models:
        known = ", ".join(run.report.models)
        raise UsageError(f"{run.report.id} has no model {model!r}, only {known}.")
    return [model] if model else list(run.report.models)


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=report.VERDICTS.index, default="pass")


def _pair(before: Sequence[Outcome], after: Sequence[Outcome]) -> list[Pair]:
    """The items that both answered, matched by the cells that were used, or else by whole rows."""
    by_key = {item.key: item for item in before}
    pairs = [(by_key[item.key], item) for item in after if item.key in by_key]
    if not pairs:
        by_row = {item.row_key: item for item in before}
        pairs = [(by_row[item.row_key], item) for item in after if item.row_key in by_row]
    return [(old, new) for old, new in pairs if not (old.error or new.error)]


def _common_metrics(pairs: Sequence[Pair]) -> list[str]:
    metrics = [name for old, new in pairs[:1] for name in new.measures if name in old.measures]
    if "perplexity" in metrics:
        counts = ([side.measures["perplexity"].weight for side in pair] for pair in pairs)
        if any(old != new for old, new in counts):
            metrics.remove("perplexity")  # it is per token, and the tokenizers differ
    return metrics


def _change(metric: str, pairs: Sequence[Pair], threshold: float) -> report.MetricChange | None:
    before, after = ([pair[side].measures[metric] for pair in pairs] for side in (0, 1))
    tested = statistics.change(metric, before, after)
    old, new = statistics.score(metric, before), statistics.score(metric, after)
    if not (tested and old and new):
        return None
    change, p_value = tested
    verdict: Verdict = "pass"
    if (change.value if statistics.is_loss(metric) else -change.value) > threshold + _ROUNDING:
        verdict = "regressed" if p_value < statistics.SIGNIFICANCE else "inconclusive"
    deltas = [_worsening(metric, pair) for pair in pairs]
    return report.MetricChange(
        before=old.value,
        after=new.value,
        change=change,
        p_value=p_value,
        worse=sum(delta > 0 for delta in deltas),
        better=sum(delta < 0 for delta in deltas),
        verdict=verdict,
    )


def _worsening(metric: str, pair: Pair) -> float:
    old, new = (side.measures[metric].total for side in pair)
    return new - old if statistics.is_loss(metric) else old - new


def _flips(pairs: Sequence[Pair], metrics: list[str]) -> tuple[int, list[report.Flip]]:
    deltas = (next(filter(None, (_worsening(name, pair) for name in metrics)), 0) for pair in pairs)
    moved = [(delta, pair) for delta, pair in zip(deltas, pairs, strict=True) if delta]
    moved.sort(key=lambda entry: -abs(entry[0]))
    most = _MAX_MOVED_LOSSES if any(map(statistics.is_loss, metrics)) else MAX_FLIPS
    return len(moved), [
        report.Flip(
            key=new.key,
            worse=worse,
            prompt=_clipped(new.prompt),
            expected=_clipped(new.expected),
            before=_clipped(old.answer),
            after=_clipped(new.answer),
        )
        for worse in (True, False)
        for old, new in [pair for delta, pair in moved if (delta > 0) == worse][:most]
    ]


def _clipped(text: str) -> str:
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]} […] {text[-half:]}"
