"""A suite with its data read and checked: all that a run asks, fixed before any of it runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel

from batchmill.jobs.evaluation.suites import tasks
from batchmill.jobs.evaluation.suites.datasets import DataSet, Opener, Row, Templates
from batchmill.jobs.evaluation.suites.judging import JudgeTask
from batchmill.jobs.evaluation.suites.models import Checkpoint, LoadedModel
from batchmill.jobs.evaluation.suites.suite import Suite, SuiteError
from batchmill.jobs.evaluation.suites.tasks import FewShotTask, Mistake, Question, Task
from batchmill.jobs.inputs.lines import BadLine, LineChecker
from batchmill.jobs.options import UNLESS_NONE, JobOptions
from batchmill.jobs.requests.errors import shown
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.store.versioned import SECOND_FORMAT, Document
from batchmill.jobs.submit.sources import input_files

_ABOUT_THE_DATA = {"data", "limit", "examples", "shots", "threshold"}
_ABOUT_THE_PROMPT = {"prompt", "instructions", "example_answer", "chat", "choices"}


class TaskItem(NamedTuple):
    key: str  # pairs it with the same item in another run
    row_key: str  # does so when that run's templates read other columns
    question: Question


class TaskVersion(BaseModel):
    """What a task consisted of. Two scores are comparable if these digests are equal."""

    scorer: str
    data: str
    data_sha256: str
    items: int
    data_digest: str  # of the items, in any order
    prompt_digest: str  # of the templates, the instructions and the examples
    settings_digest: str  # of the seed, the date, and how answers are generated and scored
    warnings: Annotated[list[str] | None, UNLESS_NONE] = None  # of gaps in the data

    @property
    def digests(self) -> tuple[str, str, str]:
        return self.data_digest, self.prompt_digest, self.settings_digest


class TaskPlan(BaseModel):
    version: TaskVersion
    examples: list[Question]
    items: list[TaskItem]
    cells: Annotated[list[dict[str, Any]] | None, UNLESS_NONE] = None  # by item, for a judge


class Plan(Document):
    newest_format = SECOND_FORMAT

    suite: Suite
    tasks: dict[str, TaskPlan]
    checkpoint: Annotated[Checkpoint | None, UNLESS_NONE] = None

    def of_checkpoint(self, checkpoint: Checkpoint) -> "Plan":
        """The run of one checkpoint, in a suite with `each`."""
        assert self.suite.watched
        return self.with_models({self.suite.watched: checkpoint.address}, checkpoint)

    def with_models(self, addresses: Mapping[str, str], checkpoint: Checkpoint | None) -> "Plan":
        suite = self.suite.with_models(addresses)
        format = SECOND_FORMAT if suite.needs_second_format else self.format
        return self.model_copy(update={"format": format, "suite": suite, "checkpoint": checkpoint})

    def versions(self) -> dict[str, TaskVersion]:
        return {name: task.version for name, task in self.tasks.items()}

    def lines(self) -> Iterator[tuple[str, str, int]]:
        """The model, the task and the item's place of every request, in order."""
        for model in self.suite.models:
            for name in self.suite.tasks:
                yield from ((model, name, place) for place in range(len(self.tasks[name].items)))

    def requests(self) -> Iterator[dict[str, Any]]:
        """An item has one seed for all the models."""
        for model, name, place in self.lines():
            key, _, question = self.tasks[name].items[place]
            seed = int(digest([self.suite.seed, key]), 16) >> 1
            address = {"custom_id": f"{model}/{name}/{key}", "model": model, "seed": seed}
            yield address | self.suite.tasks[name].request(self.tasks[name].examples, question)

    def job_options(self) -> JobOptions:
        return self._options(self.suite.models)

    def judge_options(self) -> JobOptions:
        """Of the second job, whose lines name each judge by its task."""
        return self._options(self.suite.judges)

    def _options(self, models: Mapping[str, LoadedModel]) -> JobOptions:
        suite = self.suite
        return JobOptions(
            seed=suite.seed,
            date=suite.date,
            queue=suite.queue,
            priority=suite.priority,
            expires_in=suite.expires_in,
            aliases={name: model.choice() for name, model in models.items()},
            metadata={"suite": suite.name},
        )


def make_plan(suite: Suite, opener: Opener = input_files) -> Plan:
    """Read every data set, and fill in every template. Raises SuiteError."""
    plans = {}
    for name, task in suite.tasks.items():
        try:
            plans[name] = _plan_task(suite, task, opener)
        except Mistake as mistake:
            raise SuiteError(suite.name, f"tasks.{name}.{mistake.key}", mistake.message) from None
    return Plan(format=SECOND_FORMAT if suite.needs_second_format else 1, suite=suite, tasks=plans)


class _Gaps:
    """The rows in which a cell that the prompt names is empty."""

    def __init__(self, templates: Templates, noun: str) -> None:
        self._templates, self._noun = templates, noun
        self._rows = 0
        self._places: defaultdict[str, list[str]] = defaultdict(list)  # by column

    def add(self, row: Row) -> None:
        self._rows += 1
        for column in self._templates.empty_in_prompt(row):
            self._places[column].append(row.place)

    def warnings(self) -> list[str]:
        return [
            f"The prompt's {shown(column)} is empty in {len(places):,} of {self._rows:,} "
            f"{self._noun}, the first at {places[0]}."
            for column, places in self._places.items()
        ]


def _plan_task(suite: Suite, task: Task, opener: Opener) -> TaskPlan:
    templates = Templates(task.templates())
    data = DataSet("data", task.data, opener)
    rows = data.rows(templates)
    gaps, example_gaps = _Gaps(templates, "items"), _Gaps(templates, "examples")
    examples = _examples(task, rows, opener, example_gaps) if isinstance(task, FewShotTask) else []
    items, keys, row_keys = [], Counter[str](), Counter[str]()
    cells: list[dict[str, Any]] = []
    for row in islice(rows, task.limit or tasks.MAX_ITEMS):
        question, _ = _ask(task, templates, row)
        content = templates.content_of(row)
        if isinstance(task, JudgeTask):
            cells.append(_judged_cells(task, row, question))
            content = digest([content, row._replace(cells=cells[-1]).content()])
        key = _numbered(content, keys)
        items.append(TaskItem(key, _numbered(row.content(), row_keys), question))
        gaps.add(row)
    for _ in rows:  # to the end, for the sake of the digest
        if task.limit is None:
            raise Mistake("data", f"it has over {tasks.MAX_ITEMS:,} rows; set 'limit', or split it")
    if not items:
        besides = " but the examples" if examples else ""
        raise Mistake("data", f"{task.data} has no rows{besides}")
    _check_request(task.request(examples, items[0].question))

    settings = task.model_dump(mode="json", exclude=_ABOUT_THE_DATA, exclude_defaults=True)
    wording = {key: settings.pop(key) for key in _ABOUT_THE_PROMPT & settings.keys()}
    version = TaskVersion(
        scorer=task.scorer,
        data=task.data,
        data_sha256=data.sha256.hexdigest(),
        items=len(items),
        data_digest=digest(sorted(item.key for item in items)),
        prompt_digest=digest([wording, [list(example) for example in examples]]),
        settings_digest=digest([settings, str(suite.seed), suite.date]),
        warnings=gaps.warnings() + example_gaps.warnings() or None,
    )
    return TaskPlan(version=version, examples=examples, items=items, cells=cells or None)


def _judged_cells(task: JudgeTask, row: Row, question: Question) -> dict[str, Any]:
    """Try the judge's prompt now, so that a mistake in it does not cost the first job."""
    cells = task.judged_cells(row)
    try:
        task.judge_request(question, cells, "An answer.")
    except Mistake as mistake:
        raise Mistake(mistake.key, f"{row.place}: {mistake.message}") from None
    return cells


def _examples(
    task: FewShotTask, data_rows: Iterator[Row], opener: Opener, gaps: _Gaps
) -> list[Question]:
    """The few-shot examples: from `examples`, or else the data's first rows, which it consumes."""
    own = {"example_answer": task.example_answer} if task.example_answer else {}
    templates = Templates(task.templates() | own)
    if isinstance(task.examples, str):
        source = DataSet("examples", task.examples, opener).rows(templates)
    elif task.examples:
        source = (Row(f"example {n}", cells) for n, cells in enumerate(task.examples, 1))
    else:
        source = islice(data_rows, task.shots or 0)
    rows = list(islice(source, tasks.MAX_SHOTS + 1 if task.shots is None else task.shots))
    if len(rows) > tasks.MAX_SHOTS:
        raise Mistake("shots", f"it is required where there are over {tasks.MAX_SHOTS} examples")
    if len(rows) < (task.shots or 0):
        raise Mistake("shots", f"it is {task.shots}, but there are only {len(rows)} examples")
    if rows and not (task.answer or task.example_answer):
        raise Mistake("example_answer", "it is required, as examples need answers to show")
    for row in rows:
        gaps.add(row)
    asked = (_ask(task, templates, row) for row in rows)
    return [
        Question(question.prompt, filled.get("example_answer") or task.shown_answer(question))
        for question, filled in asked
    ]


def _ask(task: Task, templates: Templates, row: Row) -> tuple[Question, dict[str, str]]:
    try:
        filled = templates.fill(row)
        if not filled["prompt"].strip():
            raise Mistake("prompt", "it is empty")
        return task.question(filled), filled
    except Mistake as mistake:
        raise Mistake(mistake.key, f"{row.place}: {mistake.message}") from None


def _check_request(body: dict[str, Any]) -> None:
    checked = LineChecker("any", {}).check({"body": body}, 1, None)
    if isinstance(checked, BadLine):
        is_prompt = checked.param in ("prompt", "messages", None)
        raise Mistake("prompt" if is_prompt else f"generation.{checked.param}", checked.message)


def _numbered(key: str, seen: Counter[str]) -> str:
    """Number a repeated key, so that the nth of some equal rows pairs with the nth elsewhere."""
    seen[key] += 1
    return key if seen[key] == 1 else f"{key}-{seen[key]}"
