"""What every kind of task has, and what a scorer must provide."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from batchmill.jobs.options import UNLESS_NONE

MAX_ITEMS = 200_000
MAX_SHOTS = 256

Proportion = Annotated[float, Field(ge=0, le=1, strict=True)]
Text = Annotated[str, Field(min_length=1)]
CompletionChoice = dict[str, Any]  # one of the `choices` of an OpenAI completion


@dataclass(eq=False)
class Mistake(Exception):
    """An error in a suite, at `key`. Callers prefix the key with their own section's."""

    key: str
    message: str


class Section(BaseModel):
    """A table of a suite file."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


class Question(NamedTuple):
    """A row of a data set, with the task's templates filled in."""

    prompt: str
    answer: str = ""
    choices: Sequence[str] = ()


class Measure(NamedTuple):
    """An item's share of a score. The score is the sum of totals over the sum of weights."""

    total: float
    weight: float = 1


class Sample(BaseModel):
    """One generated answer to an item."""

    text: str
    is_right: bool
    label: Annotated[str | None, UNLESS_NONE] = None  # a judge's
    label_probabilities: Annotated[dict[str, float] | None, UNLESS_NONE] = None


class Judgement(NamedTuple):
    answer: str  # the model's, as a report shows it
    measures: Sequence[Measure]  # one for each of the task's metrics


class Task(Section):
    """A subclass is a scorer: its fields are its keys in a suite."""

    METRICS: ClassVar[tuple[str, ...]] = ("accuracy",)

    scorer: str
    data: Text
    limit: Annotated[int, Field(ge=1, le=MAX_ITEMS, strict=True)] | None = None
    prompt: Text
    threshold: Proportion | None = None

    @property
    def metrics(self) -> Sequence[str]:
        return self.METRICS

    def templates(self) -> dict[str, str]:
        """The keys that are filled in from each row."""
        return {"prompt": self.prompt}

    def question(self, filled: Mapping[str, str]) -> Question:
        """Raises Mistake if the row cannot be scored."""
        return Question(filled["prompt"], filled.get("answer", ""))

    @abstractmethod
    def request(self, examples: Sequence[Question], question: Question) -> dict[str, Any]:
        """The body of a chat or completion request, less its model and seed."""

    @abstractmethod
    def judge(self, question: Question, choices: Sequence[CompletionChoice]) -> Judgement: ...

    def details(self, question: Question, choices: Sequence[CompletionChoice]) -> list[Sample]:
        """Each generated answer, where a judgement's one text does not tell all."""
        return []


class FewShotTask(Task):
    """Every item gets the same instructions and examples, so the engine computes them once."""

    answer: Text | None = "{{ answer }}"
    instructions: str = ""
    examples: Text | list[dict[str, JsonValue]] | None = None
    shots: Annotated[int, Field(ge=0, le=MAX_SHOTS, strict=True)] | None = None
    example_answer: Text | None = None

    def templates(self) -> dict[str, str]:
        return super().templates() | ({"answer": self.answer} if self.answer else {})

    def shown_answer(self, example: Question) -> str:
        """What follows an example's prompt, unless `example_answer` says otherwise."""
        return example.answer

    def full_prompt(self, examples: Sequence[Question], question: Question) -> str:
        solved = ["".join(continued(example.prompt, example.answer)) for example in examples]
        return "\n\n".join(filter(None, [self.instructions.strip(), *solved, question.prompt]))


def continued(prompt: str, answer: str) -> tuple[str, str]:
    """A prompt and its continuation, which takes the space between them, as tokenizers do."""
    stem = prompt.rstrip()
    gap = prompt[len(stem) :] or ("" if answer[:1].isspace() else " ")
    return stem, gap + answer
