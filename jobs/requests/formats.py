"""The shape that an answer must have, in OpenAI's spelling and in vLLM's two."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from batchmill.jobs.requests.closing import closed
from batchmill.jobs.requests.errors import field_refusal, refusal
from batchmill.jobs.requests.fields import RequestObject

ANY_OBJECT = {"type": "object"}


class AnswerFormat(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a schema, a pattern, a list of strings, or a grammar's text
    param: str


def _parse_if_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    try:
        orjson.dumps(parsed := orjson.loads(schema))  # text escapes the line's limit on nesting
    except orjson.JSONDecodeError as error:
        raise refusal(f"is not valid JSON: {error.msg}.") from None
    except orjson.JSONEncodeError:
        raise refusal("is nested too deeply; flatten it.") from None
    return parsed


Schema = Annotated[dict[str, Any], BeforeValidator(_parse_if_text)]
Choices = Annotated[list[str], Field(min_length=1)]


class NamedSchema(RequestObject):
    HARMLESS = frozenset({"name", "description", "strict"})  # a schema is always enforced

    definition: Schema = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise field_refusal("json_schema", "must be given when, and only when, it is the type.")
        return self

    def formats(self) -> list[AnswerFormat]:
        schema = self.json_schema.definition if self.json_schema else ANY_OBJECT
        return [] if self.type == "text" else [AnswerFormat("json", schema, "response_format")]


class StructuredOutputs(RequestObject):
    HARMLESS = frozenset({"disable_fallback"})
    NEUTRAL = {"disable_any_whitespace": (False,)}  # noqa: RUF012

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_additional_properties: bool = False  # for a schema in any of the spellings

    def formats(self) -> list[AnswerFormat]:
        param = "structured_outputs"
        return [
            AnswerFormat("json", self.json_schema, param),
            AnswerFormat("json", ANY_OBJECT if self.json_object else None, param),
            AnswerFormat("regex", self.regex, param),
            AnswerFormat("choice", self.choice, param),
            AnswerFormat("grammar", self.grammar, param),
        ]


class FormatFields(RequestObject):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    @property
    def answer_format(self) -> AnswerFormat | None:
        if not (formats := self._formats()):
            return None
        answer, options = formats[0], self.structured_outputs
        if answer.kind == "json" and options and options.disable_additional_properties:
            return answer._replace(value=closed(answer.value))
        return answer

    def _formats(self) -> list[AnswerFormat]:
        if self.model_fields_set.isdisjoint(FormatFields.honoured()):
            return []
        formats = [
            *(self.response_format.formats() if self.response_format else ()),
            *(self.structured_outputs.formats() if self.structured_outputs else ()),
            AnswerFormat("json", self.guided_json, "guided_json"),
            AnswerFormat("regex", self.guided_regex, "guided_regex"),
            AnswerFormat("choice", self.guided_choice, "guided_choice"),
            AnswerFormat("grammar", self.guided_grammar, "guided_grammar"),
        ]
        return [given for given in formats if given.value is not None]

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if len(formats := self._formats()) > 1:
            reason = f"adds a second format to the one in '{formats[0].param}'; keep one."
            raise field_refusal(formats[1].param, reason)
        if self.structured_outputs:
            try:
                self.answer_format  # noqa: B018
            except ValueError as error:
                raise field_refusal(formats[0].param, f"{error}.") from None
        return self
