"""Figures and findings in words, the same in a terminal, a page and a webhook."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from batchmill.jobs.evaluation.reports import report
from batchmill.jobs.evaluation.reports.statistics import Score, is_loss
from batchmill.jobs.evaluation.suites.plan import TaskVersion
from batchmill.jobs.options import cache_in_words
from batchmill.jobs.state.counts import Provenance
from batchmill.jobs.state.pins import Pin


def figure(metric: str, value: float) -> str:
    if not is_loss(metric):
        return f"{value:.1%}"
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:#.4g}"


def interval(metric: str, score: Score) -> str:
    if score.low is None or score.high is None:
        return ""
    return f"{figure(metric, score.low)} to {figure(metric, score.high)}"


def score(metric: str, estimate: Score | None) -> str:
    if estimate is None:
        return "-"
    span = interval(metric, estimate)
    return figure(metric, estimate.value) + (f" ({span})" if span else "")


def difference(metric: str, value: float) -> str:
    return _signed(value) + ("%" if is_loss(metric) else " points")


def difference_interval(change: Score) -> str:
    if change.low is None or change.high is None:
        return ""
    return f"{_signed(change.low)} to {_signed(change.high)}"


def significance(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def timestamp(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC"


def against(comparison: report.Comparison, own_run: str | None) -> str:
    """The baseline's name, less the run or the model if both sides share it."""
    run, model = comparison.baseline_run, comparison.baseline_model
    if run == own_run:
        return model
    return run if model == comparison.model else f"{run}:{model}"


def notes(comparison: report.Comparison) -> list[str]:
    unpaired = comparison.unpaired
    left_out = f"The test leaves out {unpaired:,} items that are new, or failed on either side."
    return [*comparison.flags.values(), *([left_out] if unpaired else [])]


def warnings(tasks: Mapping[str, TaskVersion]) -> list[str]:
    return [f"{name}: {text}" for name, task in tasks.items() for text in task.warnings or ()]


def describe_unpaired(model: str, others: list[str]) -> str:
    """`others` are the models that the suite's history has."""
    if model in others:
        return f"{model} has no baseline: no earlier run has a usable result of it on these tasks."
    return (
        f"{model} has no baseline: the suite's earlier runs have only {', '.join(others[:8])}. "
        f"Keep a model's name, or set models.{model}.baseline to one of those."
    )


def describe_missed(later: report.RunReport, comparison: report.Comparison) -> str:
    name = later.checkpoint.name if later.checkpoint else later.id
    return (
        f"{name} passed before this checkpoint arrived, but has regressed from it. "
        f"{comparison.model} on {comparison.task}: {comparison.reason}"
    )


def describe_change(metric: str, change: report.MetricChange, threshold: float) -> str:
    doubt = "" if change.verdict == "regressed" else ", but chance could explain it"
    return (
        f"{metric} went from {figure(metric, change.before)} to {figure(metric, change.after)} "
        f"({difference(metric, change.change.value)}, {significance(change.p_value)}), "
        f"past the threshold of {threshold:g}{doubt}."
    )


def describe_failures(result: report.Result) -> str:
    failures = result.failures.items()
    causes = " ".join(f"{cause.count:,} {code}: {cause.message}" for code, cause in failures)
    counts = f"{result.failed:,} of {result.items:,} requests failed"
    return f"{result.model} on {result.task}: {counts}. {causes}"


def differences(
    before: report.RunReport,
    before_model: str,
    after: report.RunReport,
    after_model: str,
    task: str,
) -> dict[str, str]:
    """What differs between two sides of a comparison, and so might explain a change."""
    old, new = before.tasks[task], after.tasks[task]
    flags = {}
    if old.data_digest != new.data_digest and old.data_sha256 != new.data_sha256:
        flags["data"] = f"The data changed ({old.items:,} items, now {new.items:,})."
    elif old.items != new.items:
        flags["data"] = f"The number of items changed from {old.items:,} to {new.items:,}."
    if old.prompt_digest != new.prompt_digest:
        flags["prompt"] = "The prompt changed: its template, instructions or examples."
    if old.settings_digest != new.settings_digest:
        flags["settings"] = "The seed, the date, or the settings of generation or scoring changed."

    models = before.models[before_model], after.models[after_model]
    aspects = [("model", "model", weights), ("hardware", "hardware", hardware)]
    for flag, noun, describe in [*aspects, ("backend", "back end", backend)]:
        was, now = (described(model, describe) for model in models)
        if was and now and was != now:
            flags[flag] = f"The {noun} changed from {was} to {now}."
    if all(task in (side.judges or {}) for side in (before, after)):
        was, now = (described((side.judges or {})[task], weights) for side in (before, after))
        if was and now and was != now:
            flags["judge"] = f"The judge changed from {was} to {now}."
    return flags


def described(model: report.ModelVersion, describe: Callable[[Provenance], str]) -> str:
    return " and ".join(sorted(set(map(describe, model.provenance))))


def weights(origin: Provenance) -> str:
    pin = Pin.parse(origin.revision)
    base = pin.base and f"on {pin.base} at {pin.base_revision[:12]}"
    facts = [pin.revision.rpartition(":")[2][:12], base, origin.dtype, origin.quantization]
    facts.append(cache_in_words(origin.kv_dtype))
    return f"{origin.model} ({', '.join(filter(None, facts))})"


def hardware(origin: Provenance) -> str:
    count = f"{origin.tensor_parallel} x " if origin.tensor_parallel > 1 else ""
    return f"{count}{origin.device}" + (f" ({origin.isa})" if origin.isa else "")


def backend(origin: Provenance) -> str:
    facts = [f"{name} {version}" for name, version in sorted(origin.versions.items())]
    facts += [f"reference {kernel}" for kernel in origin.fallbacks]
    return origin.backend + (f" ({', '.join(facts)})" if facts else "")


def _signed(fraction: float) -> str:
    return f"{100 * fraction:+,.1f}" if abs(fraction) < 1e4 else f"{100 * fraction:+.2g}"
