"""`batchmill run`: one job from start to end on this machine, resumed if it is the same job."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchmill.jobs import catalog
from batchmill.jobs.assembly import assemble
from batchmill.jobs.documents import check_store, new_token
from batchmill.jobs.downloads import download_final
from batchmill.jobs.errors import BatchmillError, JobNotFound, UsageError
from batchmill.jobs.inputs import InputFile, is_input_name
from batchmill.jobs.intake import stage
from batchmill.jobs.job import ERRORS, MANIFEST, OUTPUT, Job
from batchmill.jobs.launch import LocalRunner
from batchmill.jobs.ledger import Ledger
from batchmill.jobs.manifest import Manifest, final_manifest, progress_of
from batchmill.jobs.options import JobOptions
from batchmill.jobs.paths import expand
from batchmill.jobs.records import LOAD_FAILURES, RETRYABLE
from batchmill.jobs.retry import stage_retry
from batchmill.jobs.settings import Settings
from batchmill.jobs.store import Store, open_store

_WORTH_ANOTHER_TRY = RETRYABLE | LOAD_FAILURES
_PROGRESS_SECONDS = 1.0
_MAX_FRUITLESS_RESTARTS = 15


def check_apart(input: str, out: Path) -> None:
    """Refuse an input that the results would replace, or would be part of the next time."""
    source = Path(os.path.realpath(expand(input)))
    folder = out.resolve()
    is_within = input not in ("", "-") and folder.is_relative_to(source)
    if is_within and all(map(is_input_name, folder.relative_to(source).parts)):
        raise UsageError(f"--out must lie outside {input}, whose files are all read as input.")
    for name in (OUTPUT, ERRORS, MANIFEST):
        with suppress(OSError):
            status = os.fstat(sys.stdin.fileno()) if input == "-" else source.stat()
            if os.path.samestat(status, (out / name).stat()):
                raise UsageError(f"The results would replace {out / name}: choose another --out.")


def run_job(
    runner: LocalRunner,
    files: Sequence[InputFile],
    options: JobOptions,
    on_progress: Callable[[Manifest], None] = lambda _: None,
) -> Manifest:
    """Run the job to its end, and put its three files in `runner.out`."""
    store, lease_seconds = open_store(str(runner.store)), Settings.load().lease_seconds
    check_store(store)
    job = _resume_or_start(store, stage(store, _new_id(), files, options, {}), runner.machine)
    if not (manifest := final_manifest(store, job.id)):
        for name in (MANIFEST, OUTPUT, ERRORS):
            open_store(str(runner.out)).delete(name)
        manifest = _finish(store, runner, Ledger(store, job), lease_seconds, on_progress)
    download_final(store, manifest, runner.out)
    catalog.retire(store, job)
    return manifest


def _finish(
    store: Store,
    runner: LocalRunner,
    ledger: Ledger,
    lease_seconds: float,
    on_progress: Callable[[Manifest], None],
) -> Manifest:
    job = ledger.job
    fruitless, recorded = 0, -1
    while True:
        runner.begin(job.options.queue)
        status = None
        while status is None:
            on_progress(progress_of(store, ledger))
            status = runner.wait(_PROGRESS_SECONDS)
        if status >= 0:
            break
        # A signal killed it. If a request did that, the next runners will narrow down on it.
        before, recorded = recorded, ledger.survey().tally.lines
        fruitless = 0 if recorded > before else fruitless + 1
        if fruitless > _MAX_FRUITLESS_RESTARTS:
            break
        runner.restart()
    survey = ledger.survey()
    if manifest := assemble(store, survey, lease_seconds, force=True):
        return manifest
    reason = survey.waiting_reason() or f"The runner stopped early (exit status {status})."
    raise BatchmillError(f"{reason} The same command resumes the job.")


def _resume_or_start(store: Store, staged: Job, machine: Mapping[str, Any]) -> Job:
    """Of the jobs in the store only one stays: the staged one, or an earlier twin of it."""
    staged.digest = _identity(staged, machine)
    chosen = staged
    for job_id, _ in catalog.created(store):
        with suppress(JobNotFound):
            earlier = catalog.load(store, job_id)
            if earlier.digest == staged.digest and _is_whole(store, earlier):
                chosen = _continuation(store, earlier)
                break
    if catalog.find(store, chosen.id) is None:
        catalog.commit(store, chosen)
    for job_id, _ in list(catalog.created(store)):
        if job_id != chosen.id and (other := catalog.find(store, job_id)):
            catalog.delete(store, other)
    for listing, _ in list(catalog.active(store)):
        if listing.token != chosen.token:
            catalog.discard(store, listing)
    for folder in Path(store.address, "jobs").iterdir():
        if folder.name != chosen.id:
            store.delete_folder(f"jobs/{folder.name}/")
    return chosen


def _is_whole(store: Store, job: Job) -> bool:
    """Whether nothing that it needs has been deleted from the folder."""
    shards = sum(1 for _ in store.entries(job.work_key("shards/")))
    return shards == len(job.shards) and not job.read_state(store).damage


def _continuation(store: Store, job: Job) -> Job:
    """The job itself, or a retry of it if it ended with failures that may not recur."""
    manifest = final_manifest(store, job.id)
    if manifest is None or _WORTH_ANOTHER_TRY.isdisjoint(manifest.error_counts):
        return job
    retry = stage_retry(store, job, _new_id(), _WORTH_ANOTHER_TRY)
    retry.digest = job.digest
    return retry


def _identity(job: Job, machine: Mapping[str, Any]) -> str:
    """Everything known here that the answers depend on."""
    facts = [
        job.digest,
        [machine.get(name) for name in ("device", "backend", "tensor_parallel")],
        [_files_of(model.location) for model in job.models],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _files_of(model: str) -> list[tuple[str, int, int]]:
    """A model in a folder counts as changed when any of its files has."""
    with suppress(OSError, ValueError), os.scandir(model) as entries:
        files = [it for it in entries if it.is_file() and not it.name.endswith(".jsonl")]
        return sorted((it.name, it.stat().st_size, it.stat().st_mtime_ns) for it in files)
    return []


def _new_id() -> str:
    return f"run_{new_token()}"
