"""Submits for callers whom the operator does not trust with the machine or the bucket."""

from fnmatch import fnmatchcase
from itertools import islice

from batchmill.jobs import files
from batchmill.jobs.client import Client
from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import InputError, InputFile, InputOptions, read_lines
from batchmill.jobs.options import DEFAULT_QUEUE, JobOptions
from batchmill.jobs.records import Problem
from batchmill.jobs.requests import GoodLine
from batchmill.jobs.results import lifecycle
from batchmill.jobs.server.api.aliases import Alias, is_hub_id
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job, JobModel, JobState
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.submit.intake import stage

MAX_LINES = 20_000_000
_PLACES = ("/", "s3://")
_LINES_TO_PEEK_AT = 10_000


class Submitter(Client):
    def __init__(self, store: str | None = None, redis: str | None = None) -> None:
        super().__init__(store, redis)
        self.aliases: dict[str, Alias] = {}
        self.queue = DEFAULT_QUEUE  # of the models that are not named by an alias

    def submit_upload(
        self,
        file: InputFile,
        *,
        id: str | None,
        window: int,
        metadata: dict[str, str],
        origin: dict[str, str],
    ) -> str:
        """Models that callers may not use are halted from the start: no worker looks at them."""
        job_id = lifecycle.choose_id(id)
        self.check()
        options = JobOptions(
            queue=self._first_queue(file),
            expires_in=window,
            metadata=metadata,
            aliases={name: alias.choice for name, alias in self.aliases.items()},
        )
        job = stage(self.store, job_id, [file], options, origin, MAX_LINES)
        job.expires_at = job.created_at + window
        try:
            halted = self._confine(job)
        except InputRefused:
            catalog.discard(self.store, catalog.Listing.of(job))
            raise
        if halted:
            self.store.create(job.state_key, JobState(halted=halted).encode())
        if lifetime := origin.get(files.RESULTS_LIFETIME):
            files.expire_results(self.store, job_id, int(lifetime))
        job = lifecycle.start(self, job)
        if halted:
            lifecycle.end_if_over(self, ProgressReader(self.store, job).snapshot())
        return job_id

    def _first_queue(self, file: InputFile) -> str:
        """That of the first line that will run. A job's queue is needed before its intake."""
        if all(alias.queue == self.queue for alias in self.aliases.values()):
            return self.queue
        try:
            for line in islice(read_lines([file], InputOptions()), _LINES_TO_PEEK_AT):
                if isinstance(line, GoodLine) and line.model in self.aliases:
                    return self.aliases[line.model].queue
                if isinstance(line, GoodLine) and not self._refusal(line.model):
                    break
        except InputError as error:
            raise InputRefused(str(error)) from None
        return self.queue

    def _confine(self, job: Job) -> dict[int, Problem]:
        halted = {}
        for index, model in enumerate(job.models):
            queues = {it.queue for it in self.aliases.values() if _is(model, it)}
            if not queues:
                if refusal := self._refusal(model.name):
                    halted[index] = Problem("model_not_found", refusal, "model")
                    job.models[index] = model.model_copy(update={"location": ""})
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
        return halted

    def _refusal(self, name: str) -> str | None:
        """Why a caller may not name this model, if so. It never depends on what exists."""
        if is_hub_id(name):
            if self.settings.allows_model(name):
                return None
            advice = "it is outside BATCHMILL_MODELS"
        else:
            places = [it for it in self.settings.models if it.startswith(_PLACES)]
            if ".." not in name.split("/") and any(fnmatchcase(name, it) for it in places):
                return None
            advice = "a folder or an S3 address needs an alias, or a pattern in BATCHMILL_MODELS"
            advice += " that starts with / or s3://"
        offer = f" Its aliases are {', '.join(self.aliases)}." if self.aliases else ""
        return f"This server does not offer the model {name!r}: {advice}.{offer}"


def _is(model: JobModel, alias: Alias) -> bool:
    choice = alias.choice
    facts = model.name, model.revision, model.quantize, model.dtype
    return facts == (choice.model, choice.revision, choice.quantize, choice.dtype)
