"""`run --limit`: a folder where it displaces no full job, and each line's prompt for showing."""

from contextlib import suppress
from pathlib import Path

from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.local import previous
from batchmill.jobs.records import Line
from batchmill.jobs.state import catalog, shard_files
from batchmill.jobs.state.job import ERRORS, OUTPUT, Job
from batchmill.jobs.store import Store

SAMPLE = "sample"


def folder_for_sample(out: Path) -> Path:
    """`out` itself, unless it has a full job that is under way, or answers that are no sample's."""
    replaceable = set()
    for job in previous.jobs_in(out):
        if not _is_replaceable(job):
            return out / SAMPLE
        replaceable.add(job.id)
    has_files = (out / OUTPUT).exists() or (out / ERRORS).exists()
    return out / SAMPLE if has_files and previous.owner_of_files(out) not in replaceable else out


def first_requests(store: Store, job: Job, count: int) -> dict[int, Line]:
    """By line number, those of at least the first `count` lines. One refused at intake has none."""
    found: dict[int, Line] = {}
    for section, shards in shard_files.sections(job):
        requests = shard_files.read_requests(store, job, section, shards)
        found |= {line.number: line for line, _, _ in requests}
        if (count := count - shard_files.line_count(job, section, shards)) <= 0:
            break
    return found


def _is_replaceable(job: previous.LocalJob) -> bool:
    with suppress(BatchmillError):
        if catalog.load(job.store, job.id).options.limit:
            return True
        if not job.manifest().is_finished:
            return False
    return not job.has_answers()
