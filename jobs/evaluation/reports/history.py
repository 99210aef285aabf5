"""A suite's past scores, in one document of bounded size, and the choice of a baseline."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from pydantic import Field

from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.evaluation.reports import runs as stored
from batchmill.jobs.evaluation.reports import statistics
from batchmill.jobs.evaluation.reports.comparison import counterpart, is_sound
from batchmill.jobs.evaluation.reports.report import PastRun, Result, RunReport
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document

LATEST = 30  # older runs stay only while they could be chosen as a baseline


class History(Document):
    runs: list[PastRun] = Field(default_factory=list)  # oldest first


def before(store: Store, suite: str, moment: float, run_id: str) -> list[PastRun]:
    history = History.read(store, _key(suite), partial(_rebuild, store, suite)) or History()
    return [run for run in history.runs if (run.created_at, run.id) < (moment, run_id)]


def record(store: Store, report: RunReport) -> None:
    """Add a run to its suite's history. To repeat this is harmless."""

    def add(history: History) -> None:
        runs = {run.id: run for run in [*history.runs, report.as_past()]}
        ordered = sorted(runs.values(), key=lambda run: (run.created_at, run.id))
        needed = {run.id for run in ordered[-LATEST:]} | {
            run.id
            for latest in ordered[-LATEST:]
            for result in latest.results
            for by_score in (False, True)
            for run, _ in baselines(ordered, latest, result, report.max_failed, by_score)[:1]
        }
        history.runs = [run for run in ordered if run.id in needed]

    store.create(_key(report.suite), History().encode())
    History.update(store, _key(report.suite), add, partial(_rebuild, store, report.suite))


def baselines(
    past: Sequence[PastRun], run: PastRun, result: Result, max_failed: float, by_score: bool
) -> list[tuple[PastRun, Result]]:
    """The sound earlier results that could serve, the latest or the best first.

    The best is sought among those with the same data, prompt and settings, if there are any.
    """
    sound = [pair for pair in series(past, run, result) if is_sound(pair[1], max_failed)][::-1]
    alike = [pair for pair in sound if pair[0].digests[result.task] == run.digests[result.task]]
    return sorted(alike, key=lambda pair: _sort_key(pair[1])) if by_score and alike else sound


def series(
    past: Sequence[PastRun], run: PastRun, result: Result
) -> Iterator[tuple[PastRun, Result]]:
    """The counterpart of `result` in each past run that has one."""
    for other in past:
        model = counterpart(result.model, run.by_model, other.by_model)
        if model and (found := other.by_model[model].get(result.task)):
            yield other, found


def _rebuild(store: Store, suite: str) -> History:
    """Rebuild a history from the suite's readable reports. The next `record` trims it."""
    history = History()
    for summary in stored.recent(store):
        with suppress(UnknownFormat):
            if summary.suite == suite and (report := stored.report(store, summary.id)):
                history.runs.insert(0, report.as_past())
    return history


def _sort_key(result: Result) -> list[float]:
    scores = [(metric, score) for metric, score in result.scores.items() if score]
    return [score.value if statistics.is_loss(metric) else -score.value for metric, score in scores]


def _key(suite: str) -> str:
    return f"index/evaluations/suites/{suite}.json"
