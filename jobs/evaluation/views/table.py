"""Reports and comparisons for a terminal."""

from collections.abc import Iterable, Sequence

from batchmill.jobs.evaluation.reports import wording
from batchmill.jobs.evaluation.reports.report import Comparison, Judged, RunReport, RunSummary

_FLIPS_SHOWN = 3
_WIDTH = 90


def report_lines(report: RunReport) -> list[str]:
    rows = [["TASK", "METRIC", *report.models]]
    results = {(result.task, result.model): result for result in report.results}
    for task in report.tasks if results else ():
        cells = [results[task, model] for model in report.models]
        for metric in cells[0].scores:
            scores = (wording.score(metric, cell.score(metric)) for cell in cells)
            rows.append([task, metric, *scores])
        for count in ("failed", "truncated"):
            if any(getattr(cell, count) for cell in cells):
                shares = (f"{getattr(cell, count):,} of {cell.items:,}" for cell in cells)
                rows.append([task, count, *shares])
    lines = [f"{report.id}: {report.status}. Baseline: {report.baseline}.", ""]
    lines[1:1] = [f"Checkpoint: {report.checkpoint.address}"] if report.checkpoint else []
    lines += [*columns(rows), ""] if results else []
    if warnings := wording.warnings(report.tasks):
        lines += [*(f"Warning: {warning}" for warning in warnings), ""]
    if any(result.is_answered for result in report.results) and not report.comparisons:
        lines += ["There is no baseline to compare with.", ""]
    return lines + judged_lines(report)


def judged_lines(judged: Judged, with_flips: bool = False) -> list[str]:
    rows = [["TASK", "METRIC", "MODEL", "AGAINST", "CHANGE (95% INTERVAL)", "TEST", "VERDICT"]]
    notes: dict[str, list[str]] = {}
    for comparison in judged.comparisons:
        task, model = comparison.task, comparison.model
        against = wording.against(comparison, getattr(judged, "id", None))
        for metric, change in comparison.metrics.items():
            size = wording.difference(metric, change.change.value)
            size += f" ({span})" if (span := wording.difference_interval(change.change)) else ""
            p_value = wording.significance(change.p_value)
            test = f"{change.worse} worse, {change.better} better, {p_value}"
            rows.append([task, metric, model, against, size, test, change.verdict])
        for note in wording.notes(comparison):
            notes.setdefault(f"{model} against {against}: {note}", []).append(task)
    lines = [*columns(rows), ""] if len(rows) > 1 else []
    lines += [f"Note: {note} [{', '.join(tasks)}]" for note, tasks in notes.items()]
    lines += [""] if notes else []
    for comparison in judged.comparisons if with_flips else ():
        lines += _flip_lines(comparison)
    return [*lines, f"Verdict: {judged.verdict}", *(f"  {reason}" for reason in judged.reasons)]


def listing_lines(summaries: Iterable[RunSummary]) -> list[str]:
    rows = [
        [run.id, run.suite, wording.timestamp(run.created_at), run.status, run.verdict or "-"]
        for run in summaries
    ]
    return columns([["ID", "SUITE", "CREATED", "STATUS", "VERDICT"], *rows])


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _flip_lines(comparison: Comparison) -> list[str]:
    if not comparison.flips:
        return []
    shown = comparison.flips[:_FLIPS_SHOWN]
    count = f"{len(shown)} of {comparison.flipped:,}"
    lines = [f"{comparison.model} on {comparison.task}, {count} changed items:"]
    for flip in shown:
        lines.append(f"  {'worse:' if flip.worse else 'better:':8}{_short(flip.prompt)}")
        lines += [f"    was:  {_short(flip.before)}", f"    now:  {_short(flip.after)}"]
    return [*lines, ""]


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."
