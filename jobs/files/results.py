"""A finished job's two result files, as the Files API shows them. Nothing is copied."""

import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from batchmill.jobs.files import expiry
from batchmill.jobs.files.file import File, Position, read_ahead
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import ERRORS, OUTPUT, Job
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum_text

ID = re.compile(r"file-(output|errors)-(.+)")  # its kind, and its job's id
_NAMES = {"output": OUTPUT, "errors": ERRORS}


def id_of(manifest: Manifest, kind: str) -> str | None:
    """As at OpenAI, there is no file before the job has ended, and none without lines."""
    has_lines = manifest.is_finished and manifest.files[_NAMES[kind]].lines
    return f"file-{kind}-{manifest.id}" if has_lines else None


def schedule_expiry(store: Store, job: Job) -> None:
    if job.results_lifetime is not None:
        for kind in _NAMES:
            expiry.add(store, f"file-{kind}-{job.id}", time.time() + job.results_lifetime)


def position_of(job: Job, kind: str) -> Position:
    return Position(round(job.created_at * 1000), job.token, kind)


def files_of(store: Store, job: Job, kinds: Iterable[str]) -> Iterator[File]:
    manifest = final_manifest(store, job.id)
    if manifest is None or manifest.timing.finished_at is None:
        return
    lifetime = job.results_lifetime
    expires_at = None if lifetime is None else manifest.timing.finished_at + lifetime
    for kind in kinds:
        name = _NAMES[kind]
        key, size = job.key(name), manifest.files[name].bytes
        if (file_id := id_of(manifest, kind)) and store.exists(key, size):
            filename, position = f"{job.id}_{name}", position_of(job, kind)
            checksum = checksum_text(size, manifest.files[name].sha256)
            yield File(file_id, "batch_output", filename, size, expires_at, key, position, checksum)


def listing(store: Store, after: Position | None, oldest: bool) -> Iterator[File]:
    def read(entry: tuple[str, str]) -> Iterable[File]:
        job_id, token = entry
        job = catalog.find(store, job_id)
        kinds = sorted(_NAMES, reverse=oldest)
        return files_of(store, job, kinds) if job and job.token == token else ()

    # With no id, the key sorts just ahead of the cursor's own job, which has a second file.
    start = catalog.created_key(after.created_ms / 1000, after.token, "") if after else ""
    jobs: Iterable[tuple[str, str]] = catalog.created(store, start)
    if oldest:
        older = set(islice(jobs, 1, None)) if after else set()
        jobs = reversed(list(takewhile(lambda job: job not in older, catalog.created(store))))
    return read_ahead(store, iter(jobs), read)
