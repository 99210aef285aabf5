"""How a suite names a model, or a stream of checkpoints."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, model_validator

from batchmill.jobs import options
from batchmill.jobs.evaluation import natural_key
from batchmill.jobs.evaluation.suites.tasks import Section
from batchmill.jobs.options import MAX_SHORT_NAME, MODEL_SETTINGS, UNLESS_NONE

WILDCARD = re.compile(r"[*?[]")
_STEP = re.compile(r"(?:step|checkpoint|ckpt|iter)[a-z]*[-_=]?(\d{1,18})(?!\d)", re.I | re.A)
_EPOCH = re.compile(r"epochs?[-_=]?(\d{1,18})(?!\d)", re.I | re.A)
_NUMBER = re.compile(r"(?<!\d)\d{1,18}(?!\d)", re.A)


def _short_name(name: str) -> str:
    if not options.is_name(name) or len(name) > MAX_SHORT_NAME:
        raise ValueError(
            f"a name has up to {MAX_SHORT_NAME} letters, digits, '-', '_' and single dots"
        )
    return name


def _pattern(text: str) -> str:
    if not WILDCARD.search(text):
        example = f"{text.rstrip('/')[:200]}/checkpoint-*"
        raise ValueError(f"it needs a wildcard, as in {example!r}; one model goes under 'model'")
    if "**" in text:
        raise ValueError("'**' is not supported: write one '*' for each level of folders")
    if "://" in text and not re.match(r"s3://[^/*?[]+/", text):
        raise ValueError("it must be in a folder, or in s3://BUCKET/ with the bucket spelled out")
    return text.rstrip("/")


Name = Annotated[str, AfterValidator(_short_name)]
Pattern = Annotated[options.ModelName, AfterValidator(_pattern)]


class LoadedModel(Section):
    """A model and how to load it."""

    model: Annotated[options.ModelName | None, UNLESS_NONE] = None
    base: Annotated[options.ModelName | None, UNLESS_NONE] = None
    quantize: options.Quantization | None = None
    dtype: options.Dtype = None
    kv_dtype: options.KvDtype = None

    def choice(self) -> options.ModelChoice:
        return options.ModelChoice(**self.model_dump(include={"model", *MODEL_SETTINGS}))


class SuiteModel(LoadedModel):
    each: Annotated[Pattern | None, UNLESS_NONE] = None
    settle: Annotated[options.Duration | None, UNLESS_NONE] = None
    baseline: Annotated[Name | None, UNLESS_NONE] = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.model and self.each:
            raise ValueError("it takes 'model' or 'each', and not both")
        if self.settle and not self.each:
            raise ValueError("'settle' needs 'each'")
        return self


class Checkpoint(BaseModel):
    """A folder that a model's `each` matches."""

    each: str
    address: str
    name: str  # the address, from the pattern's first wildcard folder on
    step: int | None
    # A run that fails is not repeated while this digest of the files and the suite is the same.
    version: Annotated[str | None, UNLESS_NONE] = None

    @classmethod
    def at(cls, each: str, address: str) -> Self:
        parts = each.split("/")
        first = next(n for n, part in enumerate(parts) if WILDCARD.search(part))
        name = "/".join(address.split("/")[first:])
        steps = _STEP.findall(name) or _NUMBER.findall(name)
        return cls(each=each, address=address, name=name, step=int(steps[-1]) if steps else None)

    @property
    def order(self) -> tuple[int, float, Any]:
        """A name may start with a loss or a run's id, and steps may restart in each epoch."""
        epochs, steps = _EPOCH.findall(self.name), _STEP.findall(self.name)
        epoch, step = int(epochs[-1]) if epochs else 0, int(steps[-1]) if steps else math.inf
        return epoch, step, natural_key(self.name)

    def precedes(self, other: "Checkpoint") -> bool:
        return self.each == other.each and self.order < other.order
