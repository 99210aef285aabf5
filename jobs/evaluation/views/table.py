"""Reports and comparisons for a terminal."""

from collections.abc import Iterable, Sequence

from batchmill.jobs.evaluation.reports import wording
from batchmill.jobs.evaluation.reports.report import Comparison, Judged, RunReport, RunSummary

_FLIPS_SHOWN = 3
_WIDTH = 90


def report_lines(report: RunReport) -> list[str]:
    rows = [["TASK", "METRIC", *report.models]]
    results = {(it.task, it.model): it for it in report.results}
    for task in report.tasks if results else ():
        cells = [results[task, model] for model in report.models]
        for metric in cells[0].scores:
            rows.append([task, metric, *(wording.score(metric, it.scores[metric]) for it in cells)])
        for count in ("failed", "truncated"):
            if any(getattr(it, count) for it in cells):
                rows.append(
                    [task, count, *(f"{getattr(it, count):,} of {it.items:,}" for it in cells)]
                )
    lines = [f"{report.id}: {report.status}. Baseline: {report.baseline}.", ""]
    lines += [*columns(rows), ""] if results else []
    if results and not report.comparisons:
        lines += ["There is no baseline to compare with.", ""]
    return lines + judged_lines(report)


def judged_lines(judged: Judged, with_flips: bool = False) -> list[str]:
    rows = [["TASK", "METRIC", "MODEL", "AGAINST", "CHANGE (95% INTERVAL)", "TEST", "VERDICT"]]
    notes: dict[str, list[str]] = {}
    for it in judged.comparisons:
        against = wording.against(it, getattr(judged, "id", None))
        for metric, change in it.metrics.items():
            size = wording.difference(metric, change.change.value)
            size += f" ({span})" if (span := wording.difference_interval(change.change)) else ""
            test = f"{change.worse} worse, {change.better} better, {wording.chance(change.p_value)}"
            rows.append([it.task, metric, it.model, against, size, test, change.verdict])
        for note in wording.notes(it):
            notes.setdefault(f"{it.model} against {against}: {note}", []).append(it.task)
    lines = [*columns(rows), ""] if len(rows) > 1 else []
    lines += [f"Note: {note} [{', '.join(tasks)}]" for note, tasks in notes.items()]
    lines += [""] if notes else []
    for it in judged.comparisons if with_flips else ():
        lines += _flip_lines(it)
    return [*lines, f"Verdict: {judged.verdict}", *(f"  {reason}" for reason in judged.reasons)]


def listing_lines(summaries: Iterable[RunSummary]) -> list[str]:
    rows = [
        [it.id, it.suite, wording.moment(it.created_at), it.status, it.verdict or "-"]
        for it in summaries
    ]
    return columns([["ID", "SUITE", "CREATED", "STATUS", "VERDICT"], *rows])


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _flip_lines(it: Comparison) -> list[str]:
    if not it.flips:
        return []
    shown = it.flips[:_FLIPS_SHOWN]
    lines = [f"{it.model} on {it.task}, {len(shown)} of {it.flipped:,} changed items:"]
    for flip in shown:
        lines.append(f"  {'worse:' if flip.worse else 'better:':8}{_short(flip.prompt)}")
        lines += [f"    was:  {_short(flip.before)}", f"    now:  {_short(flip.after)}"]
    return [*lines, ""]


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."
