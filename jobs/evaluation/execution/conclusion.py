"""Scores a run and publishes its report. Concurrent attempts are safe: one report wins."""

import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from operator import attrgetter

from batchmill.jobs import logs
from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.evaluation.reports import history, runs, scoring
from batchmill.jobs.evaluation.reports.comparison import ModelRun, compare, judge
from batchmill.jobs.evaluation.reports.report import Comparison, ModelVersion, RunReport, RunSummary
from batchmill.jobs.evaluation.reports.runs import Outcomes, Run
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.evaluation.suites.suite import BEST, NONE, PREVIOUS, Baseline, Suite, SuiteError
from batchmill.jobs.evaluation.views.page import render_page
from batchmill.jobs.options import MODEL_SETTINGS
from batchmill.jobs.records import Record
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.webhooks import webhook


def check_baseline(store: Store, suite: Suite) -> None:
    named = suite.baseline.earlier_run
    if named not in (PREVIOUS, BEST, NONE) and not runs.report(store, named):
        reason = f"{store.address} has no finished run {named!r}; name one, 'previous' or 'best'"
        raise SuiteError(suite.name, "baseline.run", reason)


def score_run(
    store: Store, start: RunSummary, plan: Plan, manifest: Manifest, records: Iterable[Record]
) -> RunReport:
    """Write each item's outcome, and compare the scores with their baselines."""
    report = _unscored(store, start, plan)
    for result, outcomes, fingerprints in scoring.score_all(plan, records):
        key = runs.folder_of(start.id) + runs.outcomes_name(result.model, result.task)
        store.put(key, Outcomes(items=outcomes).encode())
        report.results.append(result)
        known = report.models[result.model].provenance
        known += [
            origin
            for origin in manifest.provenance
            if origin.system_fingerprint in fingerprints and origin not in known
        ]

    identity = attrgetter("model", *MODEL_SETTINGS)
    halted = {identity(m): m.message for m in manifest.halted_models}
    stopped = {result.model for result in report.results if result.failed}
    doubts = [
        f"models.{name}.model: {message}"
        for name, m in plan.suite.models.items()
        if name in stopped and (message := halted.get(identity(m)))
    ]
    if manifest.status in ("cancelled", "expired"):
        doubts.append(f"Its job {'expired' if manifest.status == 'expired' else 'was cancelled'}.")
    report.status = "failed" if doubts or not manifest.request_counts.completed else "completed"
    run = Run(store, runs.folder_of(start.id), report)
    comparisons = list(_comparisons(run, plan.suite.baseline, doubts))
    judged = judge(report.results, comparisons, report.max_failed, doubts)
    return report.model_copy(update=dict(judged) | {"history": report.history[-history.LATEST :]})


def failed_run(store: Store, start: RunSummary, plan: Plan, reason: str) -> RunReport:
    """The report of a run that has no records to score."""
    return _unscored(store, start, plan).model_copy(update={"reasons": [reason], "history": []})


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
    facts = {"run": report.id, "status": report.status, "verdict": report.verdict}
    logs.info("evaluation_ended", "An evaluation has ended.", **facts)
    if report.verdict == "pass":
        return
    data = report.model_dump(
        mode="json", include={"id", "suite", "status", "verdict", "reasons", "job", "schedule"}
    )
    data["report"] = f"{store.address}/{runs.folder_of(report.id)}{runs.PAGE}"
    kind = f"evaluation.{report.outcome}"
    webhook.announce(store, settings, f"evt_{digest([report.id, report.created_at])}", kind, data)


def _unscored(store: Store, start: RunSummary, plan: Plan) -> RunReport:
    suite, baseline = plan.suite, plan.suite.baseline
    return RunReport(
        **start.model_dump(include={"id", "suite", "created_at", "job", "schedule"}),
        status="failed",
        verdict="inconclusive",
        reasons=[],
        finished_at=time.time(),
        seed=suite.seed,
        date=suite.date.isoformat(),
        baseline=_in_words(baseline),
        thresholds={
            name: baseline.threshold if task.threshold is None else task.threshold
            for name, task in suite.tasks.items()
        },
        max_failed=baseline.max_failed,
        models={
            name: ModelVersion(
                model=model.model, quantize=model.quantize, kv_dtype=model.kv_dtype, provenance=[]
            )
            for name, model in suite.models.items()
        },
        tasks={name: task.version for name, task in plan.tasks.items()},
        results=[],
        comparisons=[],
        history=history.before(store, suite.name, start.created_at, start.id),
    )


def _in_words(baseline: Baseline) -> str:
    named = {PREVIOUS: "the previous run", BEST: "the best run", NONE: ""}
    run = named.get(baseline.earlier_run, f"the run {baseline.run}")
    model = baseline.model and f"the model {baseline.model}"
    return " and ".join(filter(None, [run, model])) or "none"


def _comparisons(run: Run, baseline: Baseline, doubts: list[str]) -> Iterator[Comparison]:
    """Each result against its baselines. A missing or unreadable one is added to `doubts`."""
    find, wanted = cache(partial(runs.find, run.store)), baseline.earlier_run
    is_named, now = wanted not in (PREVIOUS, BEST, NONE), run.report.as_past()
    past = run.report.history if wanted in (PREVIOUS, BEST) else []
    if is_named and (named := find(wanted)):
        past = [named.report.as_past()]
    max_failed = 1 if is_named else baseline.max_failed
    for result in now.results:
        if not result.is_answered:
            continue
        here = ModelRun(run, result.model)
        if baseline.model and baseline.model != result.model:
            yield compare(ModelRun(run, baseline.model), here, result.task)
        earlier = history.baselines(past, now, result, max_failed, by_score=wanted == BEST)
        damage = None
        for candidate, old in earlier:  # the first that can still be read
            try:
                if other := find(candidate.id):
                    yield compare(ModelRun(other, old.model), here, result.task)
                    break
            except UnknownFormat as error:
                logs.warning("baseline_skipped", str(error), run=run.report.id)
                damage = error
        else:
            subject = f"{result.model} on {result.task}"
            if damage:
                doubts.append(f"{subject}: its baseline cannot be read. {damage}")
            elif is_named:
                doubts.append(f"{subject}: the run {wanted} has no such result.")
