"""From input files to a staged job: every line becomes a request in a shard, or a failure."""

import hashlib
import json
from collections.abc import Callable, Sequence

from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import BadLine, GoodLine, InputError, InputFile, read_lines
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import Line, Problem
from batchmill.jobs.state.job import Job, JobModel
from batchmill.jobs.store import Store
from batchmill.jobs.streams import Hashed
from batchmill.jobs.submit.duplicates import SeenIds
from batchmill.jobs.submit.sharding import Staging

MAX_MODELS = 256


def stage(
    store: Store,
    job_id: str,
    files: Sequence[InputFile],
    options: JobOptions,
    origin: dict[str, str],
    max_lines: int | None = None,
) -> Job:
    """Read the whole input into the store. `catalog.commit` makes the result a job."""
    digest = hashlib.sha256()
    # Only intake needs the input's format. Without it, earlier releases can run the job too.
    stored = options.model_copy(update={"input_format": None})
    with Staging(store, job_id, stored, origin) as staging:
        sorter = _Sorter(staging)
        try:
            for line in read_lines([hashed(file, digest.update) for file in files], options):
                if max_lines is not None and line.line > max_lines:
                    raise InputRefused(f"The input has more than {max_lines:,} lines: split it.")
                sorter.take(line)
        except InputError as error:
            raise InputRefused(str(error)) from None
        choices = [
            options.model_dump(mode="json", exclude={"aliases"}, exclude_defaults=True),
            [model.model_dump(exclude_none=True) for model in staging.job.models],
        ]
        digest.update(json.dumps(choices, sort_keys=True).encode())
        job = staging.finish(digest.hexdigest())
    if not job.total:
        raise InputRefused("The input is empty: it holds no requests.")
    return job


class _Sorter:
    """Applies the checks that span lines."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._seen = SeenIds()
        self._models: dict[str, int] = {}

    def take(self, read: GoodLine | BadLine) -> None:
        if isinstance(read, BadLine):
            problem = read.problem
        elif (first := self._seen.first_line(read.custom_id, read.line)) != read.line:
            message = f"Line {first} has this custom_id already: give each line its own."
            problem = Problem("duplicate_custom_id", message, "custom_id")
        elif (model := self._model_index(read.model)) is None:
            message = f"A job may use at most {MAX_MODELS} models: move this line to another job."
            problem = Problem("invalid_request", message, "model")
        else:
            line = Line(read.line, read.custom_id, read.source, read.url, read.body)
            self._staging.add_request(line, model, read.sort_key)
            return
        self._staging.add_failure(Line(read.line, read.custom_id, read.source), problem)

    def _model_index(self, name: str) -> int | None:
        if name not in self._models and len(self._models) < MAX_MODELS:
            choice = self._staging.job.options.choice_for(name)
            self._models[name] = self._staging.model_index(
                JobModel(
                    name=choice.model,
                    location=choice.located(),
                    revision=choice.revision,
                    quantize=choice.quantize,
                    dtype=choice.dtype,
                )
            )
        return self._models.get(name)


def hashed(file: InputFile, update: Callable[[bytes], None]) -> InputFile:
    """The same file, which feeds a hash as it is read."""
    return file._replace(open=lambda: Hashed(file.open(), update, b"\0end of file\0"))
