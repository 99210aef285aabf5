"""What the job layer asks of an endpoint. Nothing else in it knows the shape of a body."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import orjson
from pydantic import Field

from batchmill.jobs.records import AnswerUsage
from batchmill.jobs.requests.fields import RequestObject


class Request(RequestObject):
    """A request's body, checked. Each endpoint has a subclass."""

    url: ClassVar[str]
    input_field: ClassVar[str]  # the field that holds the prompt
    minimal_body: ClassVar[dict[str, Any]]  # `--set` values are checked as additions to it

    model: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @classmethod
    def is_implied_by(cls, body: dict[str, Any]) -> bool:
        """Whether a line that has this body and no URL means this endpoint."""
        return body.get(cls.input_field) is not None

    @classmethod
    def explained(cls) -> Collection[str]:
        """Fields of other endpoints, whose refusal here has better advice than to go there."""
        return ()

    @property
    def wants_json(self) -> bool:
        """Whether the answer is forced to be JSON, and so is useless if it is cut short."""
        return False

    @property
    def uses_job_seed(self) -> bool:
        """Whether the answer may depend on `--seed` and the `custom_id`. If it cannot, identical
        requests share one answer, and a row that has moved keeps its answer."""
        return True


class TextPart(NamedTuple):
    """A piece of a prompt or an answer, as a table or the dashboard shows it."""

    label: str  # in a prompt, its role; in an answer, its finish reason
    text: str
    tool_calls: Sequence[Any] = ()
    reasoning: str = ""  # what the model thought before `text`
    scores: Mapping[str, float] | Mapping[int, float] = {}  # by label, or by a document's index
    is_vector: bool = False  # `text` is a JSON array of numbers


class Endpoint(ABC):
    schema: ClassVar[type[Request]]
    id_prefix: ClassVar[str]  # starts its answers' `id`, and no other endpoint's
    created_field: ClassVar[str] = "created"  # holds the time at which an answer was made

    @abstractmethod
    def count(self, answer: dict[str, Any]) -> AnswerUsage:
        """What an answer adds to its job's counts."""

    @abstractmethod
    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        """An answer's outputs, of which there is at least one."""

    def prompt_parts(self, body: dict[str, Any]) -> list[TextPart]:
        prompt = body.get(self.schema.input_field)
        text = prompt if isinstance(prompt, str) else orjson.dumps(prompt).decode()
        return [TextPart(self.schema.input_field, text)]

    def sort_value(self, body: dict[str, Any]) -> Any:
        """Lines whose values start alike, as JSON, run together and share the prefix cache."""
        return body.get(self.schema.input_field)

    def outline(self, record: bytes) -> dict[str, Any]:
        """A result's body: at least `model`, `system_fingerprint` and whatever `count` reads."""
        answer: dict[str, Any] = orjson.loads(record)["response"]["body"]
        return answer
