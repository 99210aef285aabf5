"""From a job's records to each item's outcome, and each model's scores."""

from collections.abc import Iterable, Iterator

from batchmill.jobs.evaluation.reports import statistics
from batchmill.jobs.evaluation.reports.report import Failure, Result
from batchmill.jobs.evaluation.reports.runs import Outcome
from batchmill.jobs.evaluation.suites.plan import Plan, TaskItem
from batchmill.jobs.evaluation.suites.tasks import Judgement, Measure, Task
from batchmill.jobs.records import Record

Scored = tuple[Result, list[Outcome], set[str]]  # the last are the fingerprints of its answers


def score_all(plan: Plan, records: Iterable[Record]) -> Iterator[Scored]:
    """`records` has one for each of the plan's requests, in their order."""
    records = iter(records)
    for model in plan.suite.models:
        for name, task in plan.suite.tasks.items():
            items = plan.tasks[name].items
            yield _score(model, name, task, ((item, next(records)) for item in items))


def _score(model: str, name: str, task: Task, pairs: Iterable[tuple[TaskItem, Record]]) -> Scored:
    outcomes: list[Outcome] = []
    failures: dict[str, Failure] = {}
    fingerprints = set()
    truncated = 0
    for item, record in pairs:
        error, response = record["error"], record["response"]
        if error:
            failure = failures.setdefault(error["code"], Failure(count=0, message=error["message"]))
            failure.count += 1
            wrong = [Measure(0, not statistics.is_loss(metric)) for metric in task.METRICS]
            judgement = Judgement("", wrong)
        else:
            assert response is not None
            body = response["body"]
            fingerprints.add(body["system_fingerprint"])
            was_cut = body["choices"][0]["finish_reason"] == "length"
            truncated += was_cut and body["usage"]["completion_tokens"] > 0
            judgement = task.judge(item.question, body["choices"])
        outcomes.append(
            Outcome(
                key=item.key,
                row_key=item.row_key,
                prompt=item.question.prompt,
                expected=item.question.answer,
                answer=judgement.answer,
                error=error["code"] if error else None,
                measures=dict(zip(task.METRICS, judgement.measures, strict=True)),
            )
        )
    scores = {}
    for metric in task.METRICS:
        measures = (outcome.measures[metric] for outcome in outcomes)
        scores[metric] = statistics.score(metric, [each for each in measures if each.weight])
    result = Result(
        model=model,
        task=name,
        items=len(outcomes),
        failed=sum(failure.count for failure in failures.values()),
        failures=failures,
        truncated=truncated,
        scores=scores,
    )
    return result, outcomes, fingerprints
