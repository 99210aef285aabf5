"""A suite's past scores, in one document of bounded size, and the choice of a baseline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import product, takewhile

from pydantic import Field

from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.evaluation.reports import ledger, statistics
from batchmill.jobs.evaluation.reports import runs as stored
from batchmill.jobs.evaluation.reports.comparison import counterpart, is_sound
from batchmill.jobs.evaluation.reports.report import PastRun, Result, RunReport, RunSummary
from batchmill.jobs.options import is_name
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document

LATEST = 30  # older runs stay only as baselines, or to chart a training run from its start
_FOLDER = "index/evaluations/suites/"


class History(Document):
    runs: list[PastRun] = Field(default_factory=list)  # as `in_order` puts them


def around(store: Store, start: RunSummary) -> tuple[list[PastRun], list[PastRun]]:
    """The runs before this one; and, if it is of a checkpoint that came late, the later steps."""
    return around_each(store, start.suite, [start])[0]


def around_each(
    store: Store, suite: str, starts: Iterable[RunSummary]
) -> list[tuple[list[PastRun], list[PastRun]]]:
    """As `around`, with one reading of the store for any number of runs."""
    known, scored = read(store, suite), cache(partial(ledger.scored_runs, store, suite))
    return [_around(start, known, scored) for start in starts]


def _around(
    start: RunSummary, known: list[PastRun], scored: Callable[[], list[PastRun]]
) -> tuple[list[PastRun], list[PastRun]]:
    if not (own := start.checkpoint):
        return [run for run in known if (run.created_at, run.id) < (start.created_at, start.id)], []

    def is_later(run: PastRun) -> bool:
        other = run.checkpoint  # one with no step, such as checkpoint-last, may be of any time
        return other is not None and other.step is not None and own.precedes(other)

    if len(known) >= LATEST and any(map(is_later, known)):  # its neighbours may have been dropped
        known = known + scored()
    others = [run for run in known if not run.checkpoint or run.checkpoint.address != own.address]
    itself = PastRun(id=start.id, created_at=start.created_at, results=[], digests={})
    itself.checkpoint = own
    ordered = in_order([*others, itself])
    place = ordered.index(itself)
    return _without_trials(ordered[:place]), list(filter(is_later, ordered[place:]))[:LATEST]


def _without_trials(past: Sequence[PastRun]) -> list[PastRun]:
    """Once checkpoints have begun, a model that was swapped in is no step of their training."""
    before = list(takewhile(lambda run: not run.checkpoint, past))
    return before + [run for run in past if run.checkpoint]


def in_order(runs: Iterable[PastRun]) -> list[PastRun]:
    """Oldest first, except that the checkpoints of one pattern take their places by step."""
    ordered = sorted({run.id: run for run in runs}.values(), key=lambda it: (it.created_at, it.id))
    points = {place: run.checkpoint for place, run in enumerate(ordered) if run.checkpoint}
    by_time = list(ordered)
    for pattern in {checkpoint.each for checkpoint in points.values()}:
        places = [place for place, checkpoint in points.items() if checkpoint.each == pattern]
        by_step = sorted(places, key=lambda place: points[place].order)
        for place, source in zip(places, by_step, strict=True):
            ordered[place] = by_time[source]
    return ordered


def record(store: Store, report: RunReport) -> None:
    """Add a run to its suite's history. To repeat this is harmless."""

    def add(history: History) -> None:
        ordered = in_order([*history.runs, report.as_past()])
        needed = {run.id for run in charted(ordered)} | next_baselines(ordered, report.max_failed)
        history.runs = [run for run in ordered if run.id in needed]

    store.create(_key(report.suite), History().encode())
    History.update(store, _key(report.suite), add, partial(_rebuild, store, report.suite))


def charted(past: Sequence[PastRun]) -> list[PastRun]:
    """The latest runs, after as many earlier steps of their training run, evenly spread."""
    latest = past[-LATEST:]
    pattern = next((run.checkpoint.each for run in latest[::-1] if run.checkpoint), None)
    steps = [
        (point.step, run)
        for run in past[:-LATEST]
        if (point := run.checkpoint) and point.each == pattern and point.step is not None
    ]
    while len(steps) > LATEST:
        del steps[min(range(1, len(steps) - 1), key=lambda n: steps[n + 1][0] - steps[n - 1][0])]
    return [*(run for _, run in steps), *latest]


def next_baselines(past: Sequence[PastRun], max_failed: float) -> set[str]:
    """The ids of the previous and the best run, for a next run that is like any of the latest."""
    choices = list(product((past, _without_trials(past)), (False, True)))
    return {
        run.id
        for latest in past[-LATEST:]
        for result in latest.results
        for runs, by_score in choices
        for run, _ in baselines(runs, latest, result, max_failed, by_score)[:1]
    }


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
        model = counterpart(result.model, run.by_model, other.by_model, result.earlier_name)
        if model and (found := other.by_model[model].get(result.task)):
            yield other, found


def suites(store: Store) -> list[str]:
    keys = (entry.key for entry in store.entries(_FOLDER) if entry.key.endswith(".json"))
    return list(filter(is_name, (key.removeprefix(_FOLDER).removesuffix(".json") for key in keys)))


def read(store: Store, suite: str) -> list[PastRun]:
    return (History.read(store, _key(suite), partial(_rebuild, store, suite)) or History()).runs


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
    return f"{_FOLDER}{suite}.json"
