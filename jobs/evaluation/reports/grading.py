"""The second job of a run: what the judges are asked, and how their labels join the answers."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

from batchmill.jobs.evaluation.suites.judging import GRADE, JudgeTask
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.evaluation.suites.tasks import CompletionChoice, Mistake
from batchmill.jobs.records import Record
from batchmill.jobs.requests.errors import INVALID_REQUEST

_NOT_GRADED = {"code": "not_graded", "message": "The run ended before the judge was asked."}


class _Answer(NamedTuple):
    record: Record
    asked: list[tuple[CompletionChoice, dict[str, Any]]]  # each choice, and its judge's request
    error: dict[str, str] | None = None  # why the judge cannot be asked


def requests(plan: Plan, records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    """They follow from the first job's records alone, so any process makes the same ones."""
    return (request for answer in _answers(plan, records) for _, request in answer.asked)


def graded(plan: Plan, records: Iterable[Record], grades: Iterable[Record]) -> Iterator[Record]:
    """The first job's records, with the judge's choice in each of theirs, or with its failure."""
    grades = iter(grades)
    for record, asked, error in _answers(plan, records):
        for choice, _ in asked:
            grade = next(grades, None)
            if grade is None:
                error = _NOT_GRADED
            elif failure := grade["error"]:
                message = f"The judge failed: {failure['message']}"
                error = {"code": f"judge_{failure['code']}", "message": message}
            else:
                assert grade["response"] is not None
                body = grade["response"]["body"]
                choice[GRADE] = body["choices"][0] | {"fingerprint": body["system_fingerprint"]}
        yield cast("Record", {**record, "error": error}) if error else record


def _answers(plan: Plan, records: Iterable[Record]) -> Iterator[_Answer]:
    for (_, name, place), record in zip(plan.lines(), records, strict=True):
        task, planned = plan.suite.tasks[name], plan.tasks[name]
        if record["error"] or not isinstance(task, JudgeTask):
            yield _Answer(record, [])
            continue
        assert record["response"] is not None
        assert planned.cells is not None
        question, cells, asked = planned.items[place].question, planned.cells[place], []
        try:
            for number, choice in enumerate(record["response"]["body"]["choices"]):
                if not choice.get("incomplete_reasoning"):
                    address = {"custom_id": f"{record['custom_id']}/{number}", "model": name}
                    body = task.judge_request(question, cells, task.text_of(choice))
                    asked.append((choice, address | body))
        except Mistake as mistake:
            message = f"tasks.{name}.{mistake.key}: {mistake.message}"
            yield _Answer(record, [], {"code": f"judge_{INVALID_REQUEST}", "message": message})
        else:
            yield _Answer(record, asked)
