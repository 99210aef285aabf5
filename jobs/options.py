"""What a submitter may choose about a job."""

import datetime
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
)

from batchmill.jobs import durations
from batchmill.jobs.errors import UsageError, validated
from batchmill.jobs.paths import expand
from batchmill.jobs.requests.classes import with_schemas
from batchmill.jobs.requests.closing import closed
from batchmill.jobs.requests.labels import checked_labels, split_labels

DEFAULT_QUEUE = "default"
PREVIOUS_RUN = "previous"  # as a schedule's `reuse`
MAX_SHORT_NAME = 64  # of a suite or a schedule, which becomes part of its runs' ids
# With its name and its revision, these tell one model from another.
MODEL_SETTINGS = ("base", "quantize", "dtype", "kv_dtype")
_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_NAME_RULE = "use up to 128 letters, digits, '-', '_' and single dots, and start with no symbol"
_DTYPE_SPELLINGS = {"auto": None, "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# The fields of a request that say what its answer may be.
_ANSWER_FIELDS = (
    *("labels", "response_format", "structured_outputs", "text"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


def is_name(name: str) -> bool:
    """Whether `name` is safe as one segment of a key or a path."""
    return _NAME.fullmatch(name) is not None


def check_name(name: str, kind: str) -> str:
    if not is_name(name):
        raise UsageError(f"{name[:140]!r} is not a valid {kind}: {_NAME_RULE}.")
    return name


def _valid_name(name: str) -> str:
    if not is_name(name):
        raise ValueError(_NAME_RULE)
    return name


def _dtype(value: object) -> object:
    return _DTYPE_SPELLINGS.get(value, value) if isinstance(value, str) else value


def _labels(value: object) -> object:
    if value is None:
        return None
    if hasattr(value, "tolist"):  # an array of NumPy or pandas
        value = value.tolist()
    try:
        return checked_labels(split_labels(value) if isinstance(value, str) else value)
    except ValueError as error:
        raise ValueError(f"it {error}") from None


def _schema(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if not isinstance(value, dict | None):
        raise ValueError("give a JSON schema as an object, or a pydantic class")
    return value


def _closable(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    closed(schema)
    return schema


JobSchema = Annotated[dict[str, JsonValue], AfterValidator(_closable)]


def _path_as_text(value: object) -> object:
    return os.path.abspath(value) if isinstance(value, os.PathLike) else value  # noqa: PTH100


QueueName = Annotated[str, AfterValidator(_valid_name)]
ModelName = Annotated[str, Field(min_length=1, max_length=1024)]
# Earlier releases refuse an option that they do not know, so None is never written.
UNLESS_NONE = Field(exclude_if=lambda value: value is None)
Quantization = Literal["int8", "int4", "fp8"]
SamplingSource = Literal["openai", "model"]
Priority = Literal["low", "normal", "high"]
InputFormat = Literal["jsonl", "json", "csv", "tsv", "parquet"]
Dtype = Annotated[Literal["float32", "float16", "bfloat16"] | None, BeforeValidator(_dtype)]
KvDtype = Annotated[Literal["int8"] | None, BeforeValidator(_dtype), UNLESS_NONE]
JobOrFolder = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_path_as_text)]
UNLESS_NORMAL = Field(exclude_if=lambda value: value == "normal")
Duration = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(durations.seconds)]
Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


def located(model: str) -> str:
    """The model as workers load it. A folder is made absolute, as they run elsewhere."""
    try:
        folder = expand(model)
        return os.path.normpath(folder.absolute()) if folder.is_dir() else model
    except OSError:
        return model


def cache_in_words(kv_dtype: str | None) -> str | None:
    """For a list of a model's settings, where "int8" alone would mean its weights."""
    return kv_dtype and f"{kv_dtype} KV cache"


class ModelChoice(BaseModel):
    """A model and how to load it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: ModelName
    base: Annotated[ModelName | None, UNLESS_NONE] = None
    revision: str | None = None  # as in a manifest's provenance; None: what it is at first load
    quantize: Quantization | None = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None

    def located(self) -> str:
        return located(self.model)

    @property
    def needs_second_format(self) -> bool:
        return bool(self.base or self.kv_dtype) or self.quantize == "fp8"


class JobOptions(BaseModel):
    """The job options of `batchmill submit`, under the same names."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    model: ModelName | None = None
    base: Annotated[ModelName | None, UNLESS_NONE] = None
    quantize: Quantization | None = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None
    seed: int = 0
    sampling_defaults: SamplingSource = Field("openai", exclude_if=lambda value: value == "openai")
    date: datetime.date | None = None
    set: Annotated[dict[str, JsonValue], BeforeValidator(with_schemas)] = {}
    template: str | None = None
    id_column: str | None = None
    labels: Annotated[list[str] | None, BeforeValidator(_labels), UNLESS_NONE] = None
    # Every pydantic model has a method called `schema`.
    answer_schema: Annotated[JobSchema | None, BeforeValidator(_schema), UNLESS_NONE] = Field(
        None, alias="schema"
    )
    embed: bool = Field(False, exclude_if=lambda value: not value)
    limit: Annotated[int | None, UNLESS_NONE] = Field(None, ge=1)
    input_format: Annotated[InputFormat | None, UNLESS_NONE] = None
    reuse: Annotated[JobOrFolder | None, UNLESS_NONE] = None
    shard_size: int | None = Field(None, ge=1, le=50_000)
    queue: QueueName = DEFAULT_QUEUE
    priority: Annotated[Priority, UNLESS_NORMAL] = "normal"
    expires_in: Duration | None = None
    metadata: Metadata = Field({}, max_length=16)
    aliases: dict[str, ModelChoice] = {}  # what a model's name, in a line or above, stands for

    @field_validator("labels", "answer_schema", "embed")
    @classmethod
    def _one_kind_of_answer(cls, value: object, info: ValidationInfo) -> object:
        if value is None or value is False:
            return value
        earlier = {"--labels": "labels", "--schema": "answer_schema"}
        others = [flag for flag, name in earlier.items() if info.data.get(name) is not None]
        fields = [*_ANSWER_FIELDS, "messages"] if info.field_name == "embed" else _ANSWER_FIELDS
        defaults = info.data.get("set", {})
        others += [f"--set {name}" for name in fields if defaults.get(name) is not None]
        if others:
            raise ValueError(f"it cannot be combined with {others[0]}; keep one of them")
        return value

    @classmethod
    def check(cls, /, **values: Any) -> Self:
        """As the constructor, but None means absent, and a mistake raises UsageError."""
        return validated(cls, values, lambda name, why: UsageError(f"Option {name[:80]!r}: {why}."))

    def choice_for(self, name: str) -> ModelChoice:
        chosen = self.aliases.get(name) or ModelChoice.model_construct(model=name)
        settings = {key: getattr(chosen, key) or getattr(self, key) for key in MODEL_SETTINGS}
        return chosen.model_copy(update=settings)

    @property
    def body_defaults(self) -> dict[str, JsonValue]:
        """What each body is given unless it says otherwise."""
        implied: dict[str, Any] = {}
        if self.sampling_defaults != "openai":
            implied["sampling_defaults"] = self.sampling_defaults
        if self.labels:
            implied["labels"] = self.labels
        if self.answer_schema is not None:
            named = {"name": "answer", "schema": closed(self.answer_schema)}
            implied["response_format"] = {"type": "json_schema", "json_schema": named}
            implied["text"] = {"format": {"type": "json_schema", **named}}  # for /v1/responses
        given = self.set.items()
        return implied | {key: it for key, it in given if it is not None or key not in implied}

    @property
    def needs_second_format(self) -> bool:
        own = ModelChoice.model_construct(model="", **self.model_dump(include=set(MODEL_SETTINGS)))
        choices = [own, *self.aliases.values()]
        if self.labels or self.answer_schema is not None or self.embed or self.limit or self.reuse:
            return True
        return self.sampling_defaults != "openai" or any(it.needs_second_format for it in choices)
