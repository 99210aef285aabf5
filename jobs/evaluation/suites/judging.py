"""The scorer that has a second model grade each answer, by choosing one of a few labels."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from batchmill.jobs import options
from batchmill.jobs.evaluation.suites.datasets import Row, Templates
from batchmill.jobs.evaluation.suites.generation import GenerationTask
from batchmill.jobs.evaluation.suites.models import LoadedModel
from batchmill.jobs.evaluation.suites.tasks import CompletionChoice, Mistake, Question, Sample, Text
from batchmill.jobs.inputs.tables import columns_named
from batchmill.jobs.requests.errors import shown
from batchmill.jobs.requests.labels import checked_labels

GRADE = "grade"  # the field in which an answer's choice carries the judge's own


def _labels(labels: list[str | int]) -> list[str]:
    try:
        return checked_labels(labels)
    except ValueError as error:
        raise ValueError(f"it {error}") from None


class Judge(LoadedModel):
    model: options.ModelName
    prompt: Text
    labels: Annotated[list[str | int], AfterValidator(_labels)] = Field(["yes", "no"])
    accept: Annotated[list[str | int], Field(min_length=1)] | None = None
    chat: bool = True

    @model_validator(mode="after")
    def _accepts_some_labels(self) -> Self:
        if unknown := sorted(self.accepted.difference(self.labels)):
            raise ValueError(f"'accept' has {shown(unknown[0])}, which is not among the labels")
        if len(self.accepted) == len(self.labels):
            raise ValueError("'accept' has every label, so no answer could be wrong")
        return self

    @property
    def accepted(self) -> set[str]:
        return set(map(str, self.accept or self.labels[:1]))


class JudgeTask(GenerationTask):
    scorer: Literal["judge"]
    answer: Text | None = None
    grader: Judge = Field(alias="judge")

    @cached_property
    def _template(self) -> Templates:
        try:
            template = Templates({"prompt": self.grader.prompt})
        except Mistake as mistake:
            raise Mistake("judge.prompt", mistake.message) from None
        if "output" not in template.columns:
            raise Mistake("judge.prompt", "it must show the judge the answer, as {{ output }}")
        return template

    def judged_cells(self, row: Row) -> dict[str, Any]:
        """The cells that the judge's prompt reads. A plan keeps them for the second job."""
        if self._template.reads_whole_row:
            return row.cells
        found = (columns_named(name, row.cells) for name in self._template.columns)
        return {column: row.cells[column] for columns in found for column in columns}

    def judge_request(
        self, question: Question, cells: Mapping[str, Any], output: str
    ) -> dict[str, Any]:
        """Raises Mistake if the judge's prompt fails on this answer."""
        own = {"row": cells, "prompt": question.prompt, "output": output}
        own |= {"answer": question.answer} if self.answer else {}
        template = self._template
        try:
            prompt = template.fill(Row("", {**cells, **own}))["prompt"]
        except Mistake as mistake:
            raise Mistake("judge.prompt", mistake.message) from None
        asked = {"messages": [{"role": "user", "content": prompt}]}
        return (asked if self.grader.chat else {"prompt": prompt}) | {"labels": self.grader.labels}

    def accepts(self, text: str, answer: str) -> bool:
        """Here `text` is the label that the judge chose."""
        return text in self.grader.accepted

    def details(self, question: Question, choices: Sequence[CompletionChoice]) -> list[Sample]:
        return [self.sample(question, choice) for choice in choices]

    def sample(self, question: Question, choice: CompletionChoice) -> Sample:
        if not (grade := choice.get(GRADE)):  # it ended while it was thinking
            return Sample(text=self.text_of(choice), is_right=False)
        label = grade["message"]["content"] if self.grader.chat else grade["text"]
        return Sample(
            text=self.text_of(choice),
            is_right=self.accepts(label, question.answer),
            label=label,
            label_probabilities=grade["label_probabilities"],
        )
