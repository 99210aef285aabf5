"""Which models the API's callers may use. They are not trusted with the machine or the bucket."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice

from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import GoodLine, InputFile, read_lines
from batchmill.jobs.options import DEFAULT_QUEUE, JobOptions
from batchmill.jobs.records import Problem
from batchmill.jobs.server.aliases import Alias, is_hub_id
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.job import NO_LOCATION, Job, JobModel

_PLACES = ("/", "s3://")
_LINES_TO_PEEK_AT = 10_000


@dataclass
class Admission:
    settings: Settings
    aliases: dict[str, Alias] = field(default_factory=dict)
    queue: str = DEFAULT_QUEUE  # of the models that are not named by an alias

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
                job.models[index] = model.model_copy(update={"location": location})
                queues = {self.queue}
            if job.options.queue not in queues:
                raise InputRefused(
                    f"A batch runs on one queue, and this file's models are on two, "
                    f"{job.options.queue!r} and {min(queues)!r}: make a batch for each."
                )

    def _refusal(self, name: str) -> str | None:
        """Why a caller may not name this model, if so. It never depends on what exists."""
        if is_hub_id(name):
            if self.settings.allows_model(name):
                return None
            advice = "it is outside BATCHMILL_MODELS"
        else:
            places = [pattern for pattern in self.settings.models if pattern.startswith(_PLACES)]
            if ".." not in name.split("/") and any(fnmatchcase(name, place) for place in places):
                return None
            advice = "a folder or an S3 address needs an alias, or a pattern in BATCHMILL_MODELS"
            advice += " that starts with / or s3://"
        offer = f" Its aliases are {', '.join(self.aliases)}." if self.aliases else ""
        return f"This server does not offer the model {name!r}: {advice}.{offer}"


def _matches(model: JobModel, alias: Alias) -> bool:
    choice = alias.choice
    facts = model.name, model.revision, model.quantize, model.dtype
    return facts == (choice.model, choice.revision, choice.quantize, choice.dtype)
