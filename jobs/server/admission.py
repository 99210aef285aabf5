"""Which models the API's callers may use. They are not trusted with the machine or the bucket."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from batchmill.jobs.errors import InputRefused, UsageError, validated
from batchmill.jobs.inputs import GoodLine, InputFile, read_lines
from batchmill.jobs.options import (
    DEFAULT_QUEUE,
    MODEL_SETTINGS,
    JobOptions,
    ModelChoice,
    SamplingSource,
    check_name,
    located,
)
from batchmill.jobs.records import Problem
from batchmill.jobs.settings import Settings, is_hub_id, offers
from batchmill.jobs.state.job import NO_LOCATION, Job, JobModel
from batchmill.jobs.state.pins import Pin

_COMMIT = re.compile(r"[0-9a-f]{40}")
_FORM = "NAME=MODEL, and then any of ,base=… ,revision=… ,quantize=… ,dtype=… ,kv_dtype=… ,queue=…"
_LINES_TO_PEEK_AT = 10_000


class Alias(NamedTuple):
    """The operator's name for a model: `gpt-4o-mini=owner/model,quantize=int8,queue=gpu`."""

    choice: ModelChoice
    queue: str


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
        if len(dict(options)) < len(options):
            raise UsageError(f"The alias {name!r} has one of its settings twice.")
        aliases[name] = _alias(name, {"queue": queue, **dict(options), "model": model})
        choice = aliases[name].choice
        for given, location in ((model, choice.model), (choice.base, choice.base)):
            if location and not settings.allows_model(location):
                raise UsageError(f"The alias {name!r} names {given!r}, outside BATCHMILL_MODELS.")
    return aliases


def _alias(name: str, options: dict[str, str]) -> Alias:
    queue = check_name(options.pop("queue"), "queue name")
    choice = validated(
        ModelChoice, options, lambda key, why: UsageError(f"The alias {name!r}, {key!r}: {why}.")
    )
    model, revision = choice.located(), choice.revision
    if revision and is_hub_id(model) and not _COMMIT.fullmatch(Pin.parse(revision).revision):
        if "@" in model:
            raise UsageError(f"The alias {name!r} has two revisions.")
        model, revision = f"{model}@{revision}", None  # a branch or a tag, which a worker pins
    found = {"model": model, "revision": revision, "base": choice.base and located(choice.base)}
    return Alias(choice.model_copy(update=found), queue)


@dataclass
class Admission:
    settings: Settings
    aliases: dict[str, Alias] = field(default_factory=dict)
    queue: str = DEFAULT_QUEUE  # of the models that are not named by an alias
    sampling_defaults: SamplingSource = "openai"  # of the batches that do not say

    def queue_for(self, file: InputFile) -> str:
        """The queue of the first line that will run. Staging needs it before reading the input."""
        if all(alias.queue == self.queue for alias in self.aliases.values()):
            return self.queue
        for line in islice(read_lines([file], JobOptions()), _LINES_TO_PEEK_AT):
            if isinstance(line, GoodLine) and line.model in self.aliases:
                return self.aliases[line.model].queue
            if isinstance(line, GoodLine) and not self._refusal(line.model):
                break
        return self.queue

    def restrict(self, job: Job) -> None:
        """Bar the staged job's models that callers may not use, so that no worker loads them."""
        for index, model in enumerate(job.models):
            queues = {alias.queue for alias in self.aliases.values() if _matches(model, alias)}
            if not queues:
                if refusal := self._refusal(model.name):
                    job.barred[index] = Problem("model_not_found", refusal, "model")
                    job.models[index] = model.model_copy(update={"location": NO_LOCATION})
                    continue
                # With a revision, no machine takes a hub id for one of its own folders.
                is_bare = is_hub_id(model.name) and "@" not in model.name
                location = f"{model.name}@main" if is_bare else model.name
                # With `*` alone the model is on the hub, and so may name no base but a hub's.
                offered = None if self.settings.models == ("*",) else self.settings.models
                job.models[index] = model.model_copy(
                    update={"location": location, "offered": offered}
                )
                queues = {self.queue}
            elif "*" not in self.settings.models:
                offered = tuple(self.settings.model_patterns())
                job.models[index] = model.model_copy(update={"offered": offered})
            if job.options.queue not in queues:
                raise InputRefused(
                    f"A batch runs on one queue, and this file's models are on two, "
                    f"{job.options.queue!r} and {min(queues)!r}: make a batch for each."
                )

    def _refusal(self, name: str) -> str | None:
        """Why a caller may not name this model, if so. It never depends on what exists."""
        if offers(self.settings.models, name):
            return None
        if is_hub_id(name):
            advice = "it is outside BATCHMILL_MODELS"
        else:
            advice = "a folder or an S3 address needs an alias, or a pattern in BATCHMILL_MODELS"
            advice += " that starts with / or s3://"
        offer = f" Its aliases are {', '.join(self.aliases)}." if self.aliases else ""
        return f"This server does not offer the model {name!r}: {advice}.{offer}"


def _matches(model: JobModel, alias: Alias) -> bool:
    choice = alias.choice
    is_alike = all(getattr(model, key) == getattr(choice, key) for key in MODEL_SETTINGS)
    return is_alike and (model.name, model.revision) == (choice.model, choice.revision)
