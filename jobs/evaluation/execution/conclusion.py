"""Scores a run and publishes its report. Concurrent attempts are safe: one report wins."""

import time
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from batchmill.jobs import logs
from batchmill.jobs.evaluation.reports import baselines, grading, history, ledger, runs, scoring
from batchmill.jobs.evaluation.reports.comparison import judge
from batchmill.jobs.evaluation.reports.report import ModelVersion, RunReport, RunSummary
from batchmill.jobs.evaluation.reports.runs import Outcomes, Run
from batchmill.jobs.evaluation.suites.models import LoadedModel
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.evaluation.suites.suite import BEST, NONE, PREVIOUS, Suite, SuiteError
from batchmill.jobs.evaluation.views.page import render_page
from batchmill.jobs.options import MODEL_SETTINGS
from batchmill.jobs.records import Record
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.webhooks import webhook

_CUT_OFF = {"cancelled": "was cancelled", "expired": "expired"}


class EndedJob(NamedTuple):
    manifest: Manifest
    records: Iterable[Record]


def check_baseline(store: Store, suite: Suite) -> None:
    named = suite.baseline.earlier_run
    if named not in (PREVIOUS, BEST, NONE) and not runs.report(store, named):
        reason = f"{store.address} has no finished run {named!r}; name one, 'previous' or 'best'"
        raise SuiteError(suite.name, "baseline.run", reason)


def needs_judge(plan: Plan, answers: EndedJob) -> bool:
    """Whether there is a second job to run. This consumes the records."""
    if not plan.suite.judges or answers.manifest.status in _CUT_OFF:
        return False
    return any(grading.requests(plan, answers.records))


def score_run(
    store: Store, start: RunSummary, plan: Plan, answers: EndedJob, grades: EndedJob | None = None
) -> RunReport:
    """Write each item's outcome, and compare the scores with their baselines."""
    report, suite = _unscored(store, start, plan), plan.suite
    records = grading.graded(plan, answers.records, grades.records if grades else ())
    for result, outcomes, fingerprints, of_judge in scoring.score_all(plan, records):
        key = runs.folder_of(start.id) + runs.outcomes_name(result.model, result.task)
        store.put(key, Outcomes(items=outcomes).encode())
        if (named := suite.models[result.model].baseline) not in suite.models:
            result.earlier_name = named
        report.results.append(result)
        _add_provenance(report.models[result.model], answers.manifest, fingerprints)
        if grades and report.judges and result.task in report.judges:
            _add_provenance(report.judges[result.task], grades.manifest, of_judge)

    failed = [result for result in report.results if result.failed]
    models = {f"models.{it.model}": suite.models[it.model] for it in failed}
    doubts = _interruptions("Its job", answers.manifest, models)
    if grades:
        graded = (result.task for result in failed if result.task in suite.judges)
        judges = {f"tasks.{task}.judge": suite.judges[task] for task in graded}
        doubts += _interruptions("Its judge's job", grades.manifest, judges)
    is_answered = any(result.is_answered for result in report.results)
    report.status = "failed" if doubts or not is_answered else "completed"
    statuses = [job.manifest.status for job in (answers, grades) if job]
    if report.checkpoint and "expired" in statuses:  # no fault of its own, so it gets another run
        report.checkpoint = report.checkpoint.model_copy(update={"version": None})
    run = Run(store, runs.folder_of(start.id), report)
    comparisons = list(baselines.comparisons(run, suite, doubts))
    doubts += baselines.missed_regressions(run, suite)
    judged = judge(report.results, comparisons, report.max_failed, doubts)
    return report.model_copy(update=dict(judged) | {"history": history.charted(report.history)})


def failed_run(store: Store, start: RunSummary, plan: Plan, reason: str) -> RunReport:
    """The report of a run that has no records to score."""
    changes = {"reasons": [reason], "history": [], "later": None}
    return _unscored(store, start, plan).model_copy(update=changes)


def publish(store: Store, report: RunReport) -> RunReport:
    """Store the report, unless another process has, and then its page, history and index entry."""
    folder = runs.folder_of(report.id)
    if not store.create(folder + runs.REPORT, report.encode()):
        report = runs.report(store, report.id) or report
    store.create(folder + runs.PAGE, render_page(report).encode())
    history.record(store, report)
    summary = report.summary()
    store.put(runs.index_key(summary), summary.encode())
    return report


def announce(store: Store, settings: Settings, report: RunReport) -> None:
    """A published run's last steps. The ledger comes second, so that no crash loses the alert."""
    facts = {"run": report.id, "status": report.status, "verdict": report.verdict}
    logs.info("evaluation_ended", "An evaluation has ended.", **facts)
    if report.verdict != "pass":
        _alert(store, settings, report)
    ledger.record(store, report)


def _alert(store: Store, settings: Settings, report: RunReport) -> None:
    data = report.model_dump(
        mode="json", include={"id", "suite", "status", "verdict", "reasons", "job", "schedule"}
    )
    data["report"] = f"{store.address}/{runs.folder_of(report.id)}{runs.PAGE}"
    if report.checkpoint:
        data["checkpoint"] = report.checkpoint.model_dump(include={"address", "name", "step"})
    kind = f"evaluation.{report.outcome}"
    webhook.announce(store, settings, f"evt_{digest([report.id, report.created_at])}", kind, data)


def _add_provenance(model: ModelVersion, manifest: Manifest, fingerprints: set[str]) -> None:
    for origin in manifest.provenance:
        if origin.system_fingerprint in fingerprints and origin not in model.provenance:
            model.provenance.append(origin)


def _interruptions(job: str, manifest: Manifest, models: Mapping[str, LoadedModel]) -> list[str]:
    """Why a job left lines unanswered. `models` are those with failures, by their suite's key."""
    identity = attrgetter("model", *MODEL_SETTINGS)
    halted = {identity(model): model.message for model in manifest.halted_models}
    reasons = [
        f"{key}.model: {message}"
        for key, model in models.items()
        if (message := halted.get(identity(model)))
    ]
    return reasons + (
        [f"{job} {_CUT_OFF[manifest.status]}."] if manifest.status in _CUT_OFF else []
    )


def _versions(models: Mapping[str, LoadedModel]) -> dict[str, ModelVersion]:
    fields = {"model", "quantize", "kv_dtype"}
    return {
        name: ModelVersion(**model.model_dump(include=fields), provenance=[])
        for name, model in models.items()
    }


def _unscored(store: Store, start: RunSummary, plan: Plan) -> RunReport:
    suite, baseline = plan.suite, plan.suite.baseline
    earlier, later = history.around(store, start)
    return RunReport(
        **start.model_dump(include={"id", "suite", "created_at", "job", "schedule", "checkpoint"}),
        status="failed",
        verdict="inconclusive",
        reasons=[],
        finished_at=time.time(),
        seed=suite.seed,
        date=suite.date.isoformat(),
        baseline=_in_words(suite),
        thresholds={
            name: baseline.threshold if task.threshold is None else task.threshold
            for name, task in suite.tasks.items()
        },
        max_failed=baseline.max_failed,
        models=_versions(suite.models),
        judges=_versions(suite.judges) or None,
        tasks=plan.versions(),
        results=[],
        comparisons=[],
        history=earlier,
        later=later or None,
    )


def _in_words(suite: Suite) -> str:
    named = {PREVIOUS: "the previous run", BEST: "the best run", NONE: ""}
    run = named.get(suite.baseline.earlier_run, f"the run {suite.baseline.run}")
    model = suite.baseline.model and f"the model {suite.baseline.model}"
    own = [f"{it.baseline} for {name}" for name, it in suite.models.items() if it.baseline]
    return " and ".join(filter(None, [run, model, *own])) or "none"
