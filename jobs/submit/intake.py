"""From input files to a staged job: every line becomes a request in a shard, or a failure."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence

from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import BadLine, GoodLine, InputFile, read_lines
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import Line, Problem
from batchmill.jobs.state.job import Job, JobModel
from batchmill.jobs.store import Store
from batchmill.jobs.streams import Hashed
from batchmill.jobs.submit.duplicates import SeenIds
from batchmill.jobs.submit.sharding import Staging

MAX_MODELS = 256
_TOO_MANY_MODELS = Problem(
    "invalid_request",
    f"A job may use at most {MAX_MODELS} models: move this line to another job.",
    "model",
)


def read_input(files: Sequence[InputFile], options: JobOptions) -> Iterator[GoodLine | BadLine]:
    """The input's checked lines, in which a repeated custom_id fails. Refuses an empty input."""
    seen, line = SeenIds(), None
    for line in read_lines(files, options):
        yield seen.check(line) if isinstance(line, GoodLine) else line
    if line is None:
        raise InputRefused("The input is empty: it holds no requests.")


def stage(
    store: Store,
    job_id: str,
    files: Sequence[InputFile],
    options: JobOptions,
    origin: dict[str, str],
    max_lines: int | None = None,
) -> Job:
    """Read the whole input into the store. `submission.start` makes the result a job."""
    digest = hashlib.sha256()
    models: dict[str, int] = {}  # the index in the job of each name that a line has used
    # Only intake needs the input's format. Without it, earlier releases can run the job too.
    stored = options.model_copy(update={"input_format": None})
    with Staging(store, job_id, stored, origin) as staging:
        for read in read_input([hashed(file, digest.update) for file in files], options):
            if max_lines is not None and read.line > max_lines:
                raise InputRefused(f"The input has more than {max_lines:,} lines: split it.")
            if isinstance(read, BadLine):
                staging.add_failure(Line(read.line, read.custom_id, read.source), read.problem)
            elif read.model not in models and len(models) == MAX_MODELS:
                staging.add_failure(Line(read.line, read.custom_id, read.source), _TOO_MANY_MODELS)
            else:
                if read.model not in models:
                    models[read.model] = staging.model_index(_job_model(options, read.model))
                line = Line(read.line, read.custom_id, read.source, read.url, read.body)
                staging.add_request(line, models[read.model], read.sort_key)
        choices = [
            options.model_dump(mode="json", exclude={"aliases"}, exclude_defaults=True),
            [model.model_dump(exclude_none=True) for model in staging.job.models],
        ]
        digest.update(json.dumps(choices, sort_keys=True).encode())
        return staging.finish(digest.hexdigest())


def _job_model(options: JobOptions, name: str) -> JobModel:
    choice = options.choice_for(name)
    settings = choice.model_dump(include={"revision", "quantize", "dtype"})
    return JobModel(name=choice.model, location=choice.located(), **settings)


def hashed(file: InputFile, update: Callable[[bytes], None]) -> InputFile:
    """The same file, which feeds a hash as it is read."""
    return file._replace(open=lambda: Hashed(file.open(), update, b"\0end of file\0"))
