"""From input files to a staged job: every line becomes a request in a shard, or a failure."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from batchmill.jobs.cell_counts import CellCounts
from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import BadLine, GoodLine, InputFile, read_lines
from batchmill.jobs.inputs.partitions import partitions_of
from batchmill.jobs.inputs.reader import KeepRow
from batchmill.jobs.options import JobOptions, located
from batchmill.jobs.records import Line, Problem
from batchmill.jobs.state import row_files
from batchmill.jobs.state.job import Job, JobModel
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import SECOND_FORMAT
from batchmill.jobs.streams import Hashed
from batchmill.jobs.submit.sharding import Staging

MAX_MODELS = 256
_KEY_BYTES, _LINE_BYTES = 12, 4  # of each entry in `SeenIds`
_TOO_MANY_MODELS = Problem(
    "invalid_request",
    f"A job may use at most {MAX_MODELS} models: move this line to another job.",
    "model",
)


class SeenIds:
    """Finds repeated ids among millions, in 16 bytes each where a set would take 100."""

    def __init__(self) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)

    def check(self, line: GoodLine) -> GoodLine | BadLine:
        """The line itself, or its failure if an earlier line has its custom_id."""
        if (first := self.first_line(line.custom_id, line.line)) == line.line:
            return line
        message = f"Line {first} has this custom_id already: give each line its own."
        return BadLine(*line[:3], "duplicate_custom_id", message, "custom_id")

    def first_line(self, custom_id: str, line: int) -> int:
        """The line on which `custom_id` first appeared: `line` itself if it is new."""
        digest = hashlib.blake2b(custom_id.encode(), digest_size=_KEY_BYTES + 2).digest()
        key, bucket = digest[:_KEY_BYTES], self._buckets[digest[_KEY_BYTES:]]
        at = bucket.find(key)  # a false match, aligned or not, is as unlikely as 96 equal bits
        if at < 0:
            bucket += key + line.to_bytes(_LINE_BYTES)
            return line
        return int.from_bytes(bucket[at + _KEY_BYTES : at + _KEY_BYTES + _LINE_BYTES])


def read_input(
    files: Sequence[InputFile],
    options: JobOptions,
    counts: CellCounts | None = None,
    keep_row: KeepRow | None = None,
) -> Iterator[GoodLine | BadLine]:
    """The input's checked lines, in which a repeated custom_id fails. Refuses an empty input."""
    seen, line = SeenIds(), None
    for line in read_lines(files, options, counts, keep_row):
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
        files = [hashed(file, digest.update) for file in files]
        for read in read_input(files, options, staging.job.cells, staging.rows.add):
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
                staging.add_request(line, models[read.model], read.sort_key, read.shared_digest)
                if read.needs_second_format:
                    staging.job.format = SECOND_FORMAT
        choices = [
            options.model_dump(mode="json", exclude={"aliases"}, exclude_defaults=True),
            [model.model_dump(exclude_none=True) for model in staging.job.models],
        ]
        digest.update(json.dumps(choices, sort_keys=True).encode())
        staging.rows.flush()  # the stored rows tell whether the input was Parquet
        digest.update(cells_in_paths(files, staging.job))
        return staging.finish(digest.hexdigest())


def _job_model(options: JobOptions, name: str) -> JobModel:
    choice = options.choice_for(name)
    settings = choice.model_dump(include={"revision", "quantize", "dtype", "kv_dtype"})
    base = choice.base and located(choice.base)
    return JobModel(name=choice.model, location=choice.located(), base=base, **settings)


def cells_in_paths(files: Sequence[InputFile], job: Job) -> bytes:
    """The part of a Parquet input that is not in its bytes: folders such as `year=2024`."""
    if all(part.encoding != "arrow" for part in row_files.parts_of(job)):
        return b""
    return json.dumps(list(partitions_of(file.name for file in files).values())).encode()


def hashed(file: InputFile, update: Callable[[bytes], None]) -> InputFile:
    """The same file, which feeds a hash as it is read."""
    return file._replace(open=lambda: Hashed(file.open(), update, b"\0end of file\0"))
