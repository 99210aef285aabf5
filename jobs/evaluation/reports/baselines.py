"""Compares a run's results with their baselines, and says where one is lacking."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice

from batchmill.jobs import logs
from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.evaluation.reports import history, runs, wording
from batchmill.jobs.evaluation.reports.comparison import ModelRun, compare, is_sound
from batchmill.jobs.evaluation.reports.report import Comparison, PastRun, Result
from batchmill.jobs.evaluation.reports.runs import Run
from batchmill.jobs.evaluation.suites.suite import BEST, NONE, PREVIOUS, Suite


def comparisons(run: Run, suite: Suite, doubts: list[str]) -> Iterator[Comparison]:
    """Each result against its baselines. A missing or unreadable one is added to `doubts`."""
    find, wanted = cache(partial(runs.find, run.store)), suite.baseline.earlier_run
    is_named, now = wanted not in (PREVIOUS, BEST, NONE), run.report.as_past()
    past = run.report.history if wanted in (PREVIOUS, BEST) else []
    if is_named and (named := find(wanted)):
        past = [named.report.as_past()]
    max_failed = 1 if is_named else suite.baseline.max_failed
    answered = [result for result in now.results if result.is_answered]
    settled = set()  # the models that have a baseline of their own, or a doubt about it
    for result in answered:
        here, subject = ModelRun(run, result.model), f"{result.model} on {result.task}"
        peer = suite.models[result.model].baseline
        if peer in suite.models:
            settled.add(result.model)
        else:
            peer = suite.baseline.model
        if peer and peer != result.model:
            yield compare(ModelRun(run, peer), here, result.task)
        earlier = history.baselines(past, now, result, max_failed, by_score=wanted == BEST)
        found = _against_first(earlier, find, here, result.task)
        if isinstance(found, Comparison):
            yield found
        elif found:
            doubts.append(f"{subject}: its baseline cannot be read. {found}")
        elif is_named:
            doubts.append(f"{subject}: the run {wanted} has no such result.")
        elif earlier:
            doubts.append(f"{subject}: the report of its baseline, {earlier[0][0].id}, is deleted.")
        if earlier or is_named:
            settled.add(result.model)

    usable = (it.model for other in past[::-1] for it in other.results if is_sound(it, max_failed))
    if known := list(dict.fromkeys(usable)):  # else the suite has no history to pair with
        unpaired = dict.fromkeys(it.model for it in answered if it.model not in settled)
        doubts += [wording.describe_unpaired(model, known) for model in unpaired]


def missed_regressions(run: Run, suite: Suite) -> Iterator[str]:
    """How the next step, if it passed before this checkpoint arrived, is worse than this one."""
    now, later = run.report.as_past(), run.report.later or []
    if suite.baseline.earlier_run not in (PREVIOUS, BEST):
        return
    for result in (it for it in now.results if is_sound(it, suite.baseline.max_failed)):
        following = history.series(later, now, result)
        for step, its in islice((pair for pair in following if pair[1].is_answered), 1):
            with suppress(UnknownFormat):
                other = runs.find(run.store, step.id)
                if other and other.report.verdict == "pass":
                    sides = ModelRun(run, result.model), ModelRun(other, its.model)
                    if (found := compare(*sides, result.task)).verdict == "regressed":
                        yield wording.describe_missed(other.report, found)


def _against_first(
    earlier: Sequence[tuple[PastRun, Result]],
    find: Callable[[str], Run | None],
    here: ModelRun,
    task: str,
) -> Comparison | UnknownFormat | None:
    """The comparison with the first of the runs that can still be read, or else their damage."""
    damage = None
    for candidate, old in earlier:
        try:
            if other := find(candidate.id):
                return compare(ModelRun(other, old.model), here, task)
        except UnknownFormat as error:
            logs.warning("baseline_skipped", str(error), run=here.run.report.id)
            damage = error
    return damage
