"""A suite file: models, tasks and a baseline. Each mistake in it is reported with its key."""

import datetime
import glob
import posixpath
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from batchmill.jobs import options
from batchmill.jobs.errors import InputRefused, UsageError, validated
from batchmill.jobs.evaluation.suites.generation import ExactMatch, JsonSchema, Number, Regex
from batchmill.jobs.evaluation.suites.judging import Judge, JudgeTask
from batchmill.jobs.evaluation.suites.likelihood import MultipleChoice, Perplexity
from batchmill.jobs.evaluation.suites.models import Name, SuiteModel
from batchmill.jobs.evaluation.suites.tasks import Mistake, Proportion, Section, Task
from batchmill.jobs.inputs import InputError
from batchmill.jobs.inputs.decoding import peek, utf8_chunks
from batchmill.jobs.options import MAX_SHORT_NAME
from batchmill.jobs.requests.errors import shown, suggestion
from batchmill.jobs.submit.sources import input_files

AnyTask = ExactMatch | Number | Regex | JsonSchema | MultipleChoice | Perplexity | JudgeTask
SCORERS: dict[str, type[Task]] = {
    get_args(kind.model_fields["scorer"].annotation)[0]: kind for kind in get_args(AnyTask)
}
PREVIOUS, BEST, NONE = "previous", "best", "none"
_PATH_KEYS = ("data", "examples")  # of a task
_MAX_BYTES = 1 << 20


class Baseline(Section):
    run: options.QueueName | None = None  # "previous", "best", "none" or a run's id
    model: Name | None = None
    threshold: Proportion = 0.01
    max_failed: Proportion = 0.0

    @property
    def earlier_run(self) -> str:
        return self.run or (NONE if self.model else PREVIOUS)


class Suite(Section):
    name: Name
    seed: Annotated[int, Field(ge=0, lt=2**63, strict=True)] = 0
    date: datetime.date = datetime.date(2026, 1, 1)
    queue: options.QueueName = options.DEFAULT_QUEUE
    priority: Annotated[options.Priority, options.UNLESS_NORMAL] = "normal"
    expires_in: options.Duration | None = None
    baseline: Baseline = Baseline()
    models: Annotated[dict[Name, SuiteModel], Field(min_length=1, max_length=32)]
    tasks: Annotated[
        dict[Name, Annotated[AnyTask, Field(discriminator="scorer")]],
        Field(min_length=1, max_length=256),
    ]

    @model_validator(mode="after")
    def _baseline_is_a_model(self) -> Self:
        if self.baseline.model and self.baseline.model not in self.models:
            known = ", ".join(self.models)
            raise Mistake("baseline.model", f"it must be one of the suite's models: {known}")
        return self

    @model_validator(mode="after")
    def _models_fit_together(self) -> Self:
        for name, model in self.models.items():
            if not (model.model or model.each):
                raise Mistake(f"models.{name}.model", "it is required, unless 'each' is set")
            if model.each and name != self.watched:
                reason = f"models.{self.watched} has it too; give each training run its own suite"
                raise Mistake(f"models.{name}.each", reason)
            if model.baseline == name:
                raise Mistake(f"models.{name}.baseline", "it must name another model")
        return self

    @property
    def watched(self) -> str | None:
        """The model that has `each`, if any."""
        return next((name for name, model in self.models.items() if model.each), None)

    @property
    def judges(self) -> dict[str, Judge]:
        """By task."""
        tasks = self.tasks.items()
        return {name: task.grader for name, task in tasks if isinstance(task, JudgeTask)}

    @property
    def needs_second_format(self) -> bool:
        models, tasks = self.models.values(), self.tasks.values()
        return (
            any(it.each or it.baseline or it.choice().needs_second_format for it in models)
            or any(getattr(task, key, None) for task in tasks for key in ("samples", "pass_at"))
            or bool(self.judges)
            or self.priority != "normal"
        )

    def with_models(self, addresses: Mapping[str, str]) -> "Suite":
        """The suite with other weights under some of its models' names. Their settings stay."""
        table = self.model_dump()
        for name, address in addresses.items():
            table["models"][name] |= {"model": address, "each": None, "settle": None}
        return Suite.model_validate(table)

    def data_addresses(self) -> set[str]:
        sources = (getattr(task, key, None) for task in self.tasks.values() for key in _PATH_KEYS)
        return {source for source in sources if isinstance(source, str)}


class SuiteError(UsageError):
    def __init__(self, suite: str, key: str, message: str) -> None:
        reason = message.rstrip(".")
        end = "" if reason.endswith("?") else "."
        super().__init__(f"Suite {suite}: {key}: {reason}{end}")


def load_suite(address: str) -> Suite:
    """Read a suite from a file or an S3 object. Its paths are relative to that."""
    name, table = _read_table(address)
    try:
        suite = Suite.model_validate({"name": _as_name(Path(name).stem)} | table)
        suite = _with_absolute_paths(suite, address)
        _refuse_patterns(suite)
        return suite
    except ValidationError as error:
        raise SuiteError(address, *_explain(error.errors())) from None
    except Mistake as mistake:
        raise SuiteError(address, mistake.key, mistake.message) from None


def swaps_in(suite: Suite, arguments: Iterable[str]) -> dict[str, str]:
    """The models that `--model NAME=MODEL` names. A folder counts from the working directory."""
    swaps: dict[str, str] = {}
    for argument in arguments:
        name, _, model = argument.partition("=")
        if name not in suite.models or not model:
            known = ", ".join(suite.models)
            reason = f"write NAME=MODEL, where NAME is one of the suite's models: {known}"
        elif name in swaps:
            reason = f"{name} is named twice"
        elif _is_pattern(model):
            reason = f"it takes no wildcard; put the pattern in the suite, as models.{name}.each"
        else:
            choice = validated(options.ModelChoice, {"model": model}, _bad_swap)
            swaps[name] = choice.located()
            continue
        raise _bad_swap(shown(argument), reason)
    return swaps


def _bad_swap(argument: str, reason: str) -> UsageError:
    return UsageError(f"--model {argument}: {reason}.")


def _is_pattern(model: str) -> bool:
    return ("*" in model or "?" in model) and not posixpath.isdir(model)


def _refuse_patterns(suite: Suite) -> None:
    """`Suite` itself does not, as the plans of earlier releases must still open."""
    sections = {f"models.{name}": model for name, model in suite.models.items()}
    judges = {f"tasks.{name}.judge": judge for name, judge in suite.judges.items()}
    for section, model in (sections | judges).items():
        for key, value in (("model", model.model), ("base", model.base)):
            if value and _is_pattern(value):
                advice = f'; to score every checkpoint that matches, write each = "{value}"'
                reason = "it names one model, and takes no wildcard"
                is_scored = key == "model" and section in sections
                raise Mistake(f"{section}.{key}", reason + advice * is_scored)


def _read_table(address: str) -> tuple[str, dict[str, Any]]:
    try:
        file, *others = input_files(address)
        if others:
            raise InputError("it is a folder; name the .toml file")
        with closing(file.open()) as stream:
            data, _ = peek(utf8_chunks(stream), _MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"it is over {_MAX_BYTES >> 20} MiB; keep the data in its own files")
        return file.name, tomllib.loads("\n".join(data.decode().replace("\r\n", "\n").split("\r")))
    except InputError as error:
        reason = str(error).rstrip(".")
    except InputRefused as error:
        raise InputRefused(str(error).replace("The input", "The suite")) from None
    except UnicodeDecodeError:
        reason = "it is not UTF-8 text; save it as UTF-8"
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        reason = f"it is not valid TOML: {error}"
    raise UsageError(f"Suite {address}: {reason}.")


def _as_name(stem: str) -> str:
    words = "".join(c if c.isascii() and (c.isalnum() or c == "_") else " " for c in stem)
    return "-".join(words.split()).lstrip("_-")[:MAX_SHORT_NAME] or "suite"


def _with_absolute_paths(suite: Suite, address: str) -> Suite:
    in_bucket = address.startswith("s3://")

    def place(path: str, is_glob: bool = False) -> str:
        literal = glob.escape if is_glob else str  # the suite's own folder holds no wildcard
        if "://" in path:
            return path
        if in_bucket and not path.startswith("/"):
            folder = posixpath.dirname(address.removeprefix("s3://"))
            return "s3://" + posixpath.normpath(f"{literal(folder)}/{path}")
        folder = posixpath.abspath(posixpath.dirname(posixpath.expanduser(address)))
        return posixpath.normpath(posixpath.join(literal(folder), posixpath.expanduser(path)))

    def model_at(name: str) -> str:
        is_path = name.startswith(("./", "../", "~")) or posixpath.isdir(place(name))
        return place(name) if is_path else name

    table = suite.model_dump()
    judges = [task["judge"] for task in table["tasks"].values() if "judge" in task]
    for model in [*table["models"].values(), *judges]:
        model |= {key: model_at(model[key]) for key in ("model", "base") if key in model}
        model |= {"each": place(model["each"], is_glob=True)} if "each" in model else {}
    for task in table["tasks"].values():
        task |= {key: place(task[key]) for key in _PATH_KEYS if isinstance(task.get(key), str)}
    return Suite.model_validate(table)


def _explain(errors: list[ErrorDetails]) -> tuple[str, str]:
    """A key and its fault. A misspelt key comes first: it is also why another is missing."""
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    section: type[Section] = Suite
    steps = [str(step) for step in error["loc"] if step != "[key]"]
    if steps[0] == "tasks" and len(steps) > 2:
        section = SCORERS[steps.pop(2)]
        is_judges = section is JudgeTask and steps[2:3] == ["judge"] and len(steps) > 3
        section = Judge if is_judges else section
        del steps[3 + is_judges :]  # what follows names the member of a union
    elif len(steps) > 1:
        section = Baseline if steps[0] == "baseline" else SuiteModel
    key = ".".join(step[:MAX_SHORT_NAME] for step in steps)
    scorers = ", ".join(SCORERS)

    match error["type"]:
        case "extra_forbidden":
            known = [field.alias or name for name, field in section.model_fields.items()]
            hint = suggestion(steps[-1], known) or f" It takes: {', '.join(known)}"
            return key, f"there is no such key.{hint}"
        case "missing":
            return key, "it is required"
        case "union_tag_not_found" | "union_tag_invalid":
            return f"{key}.scorer", f"it must be one of {scorers}"
        case "dict_type" | "model_type" | "model_attributes_type":
            table = f"{key}.NAME" if key in ("models", "tasks") else key
            return key, f"it must be a table: write [{table}], and its keys below"
        case "value_error":
            return key, error["msg"].removeprefix("Value error, ")
        case "too_short" | "string_too_short":
            return key, "it must not be empty"
    wanted = error["msg"].replace("Input should", "it should")
    return key, f"{wanted}, not {shown(error['input'])}"
