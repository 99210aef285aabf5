"""The operator's names for models: `gpt-4o-mini=owner/model,quantize=int8,queue=gpu`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import ValidationError

from batchmill.jobs.errors import UsageError, first_complaint
from batchmill.jobs.options import ModelChoice, check_name
from batchmill.jobs.settings import Settings

_HUB_ID = re.compile(r"(?!.*\.\.)\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.+/-]*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FORM = "NAME=MODEL, and then any of ,revision=… ,quantize=… ,dtype=… ,queue=…"


class Alias(NamedTuple):
    choice: ModelChoice
    queue: str


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def parse_aliases(entries: Iterable[str], queue: str, settings: Settings) -> dict[str, Alias]:
    """`queue` is for the aliases that name no queue."""
    aliases = {}
    for entry in entries:
        pairs = [[half.strip() for half in part.split("=", 1)] for part in entry.split(",")]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise UsageError(f"The alias {entry!r} should be {_FORM}.")
        (name, model), *options = pairs
        if name in aliases:
            raise UsageError(f"The alias {name!r} is given twice.")
        aliases[name] = _alias(name, {"queue": queue, **dict(options), "model": model})
        if not settings.allows_model(aliases[name].choice.model):
            raise UsageError(f"The alias {name!r} names {model!r}, outside BATCHMILL_MODELS.")
    return aliases


def _alias(name: str, options: dict[str, str]) -> Alias:
    queue = check_name(options.pop("queue"), "queue name")
    try:
        choice = ModelChoice.model_validate(options)
    except ValidationError as error:
        option, complaint = first_complaint(error)
        raise UsageError(f"The alias {name!r}, {option!r}: {complaint}.") from None
    model, revision = choice.located(), choice.revision
    if revision and is_hub_id(model) and not _COMMIT.fullmatch(revision):
        if "@" in model:
            raise UsageError(f"The alias {name!r} has two revisions.")
        model, revision = f"{model}@{revision}", None  # a branch or a tag, which a worker pins
    return Alias(choice.model_copy(update={"model": model, "revision": revision}), queue)
