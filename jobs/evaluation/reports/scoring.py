"""From a job's records to each item's outcome, and each model's scores."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from batchmill.jobs.evaluation.reports import statistics
from batchmill.jobs.evaluation.reports.report import Failure, Result
from batchmill.jobs.evaluation.reports.runs import Outcome
from batchmill.jobs.evaluation.suites.judging import GRADE
from batchmill.jobs.evaluation.suites.plan import Plan, TaskItem
from batchmill.jobs.evaluation.suites.tasks import Judgement, Measure, Task
from batchmill.jobs.records import Record


class Scored(NamedTuple):
    result: Result
    outcomes: list[Outcome]
    fingerprints: set[str]  # of its answers
    judge_fingerprints: set[str]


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
    fingerprints, judge_fingerprints = set(), set()
    truncated = 0
    for item, record in pairs:
        error, response = record["error"], record["response"]
        if error:
            failure = failures.setdefault(error["code"], Failure(count=0, message=error["message"]))
            failure.count += 1
            wrong = [Measure(0, not statistics.is_loss(metric)) for metric in task.metrics]
            judgement = Judgement("", wrong)
            samples = []
        else:
            assert response is not None
            body = response["body"]
            fingerprints.add(body["system_fingerprint"])
            judge_fingerprints |= {
                it[GRADE]["fingerprint"] for it in body["choices"] if GRADE in it
            }
            was_cut = any(choice["finish_reason"] == "length" for choice in body["choices"])
            truncated += was_cut and body["usage"]["completion_tokens"] > 0
            judgement = task.judge(item.question, body["choices"])
            samples = task.details(item.question, body["choices"])
        outcomes.append(
            Outcome(
                key=item.key,
                row_key=item.row_key,
                prompt=item.question.prompt,
                expected=item.question.answer,
                answer=judgement.answer,
                error=error["code"] if error else None,
                measures=dict(zip(task.metrics, judgement.measures, strict=True)),
                samples=samples or None,
            )
        )
    answered = any(outcome.error is None for outcome in outcomes)
    scores = dict.fromkeys(task.metrics)
    for metric in task.metrics if answered else ():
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
    return Scored(result, outcomes, fingerprints, judge_fingerprints)
