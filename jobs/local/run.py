"""`batchmill run`: one job from start to end on this machine, resumed if it is the same job."""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from batchmill.jobs.errors import BatchmillError, UnknownFormat, UsageError
from batchmill.jobs.inputs import InputFile, is_input_name
from batchmill.jobs.launch import MAX_FRUITLESS_RESTARTS, LocalRunner
from batchmill.jobs.local import previous, reusing
from batchmill.jobs.local.previous import LocalJob
from batchmill.jobs.local.resuming import Command
from batchmill.jobs.options import JobOptions
from batchmill.jobs.paths import expand
from batchmill.jobs.records import INPUT_LOST, LOAD_FAILURES, RETRYABLE
from batchmill.jobs.results import downloads, ending
from batchmill.jobs.results.table_files import table_name, tables_in
from batchmill.jobs.services import Services
from batchmill.jobs.settings import Settings
from batchmill.jobs.state import catalog, shard_files, transitions
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Job, job_key
from batchmill.jobs.state.manifest import Manifest, final_manifest, read_current_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store import Store, open_store
from batchmill.jobs.store.versioned import new_token
from batchmill.jobs.submit.retry import stage_retry
from batchmill.jobs.submit.submission import start

_WORTH_ANOTHER_TRY = RETRYABLE | LOAD_FAILURES
_PROGRESS_SECONDS = 1.0


def check_apart(input: str, out: Path, format: str = "jsonl") -> None:
    """Refuse an input that the results would replace, or would be part of the next time."""
    source = Path(os.path.realpath(expand(input)))
    folder = out.resolve()
    is_within = input not in ("", "-") and folder.is_relative_to(source)
    if is_within and all(map(is_input_name, folder.relative_to(source).parts)):
        raise UsageError(f"--out must lie outside {input}, whose files are all read as input.")
    tables = tables_in(open_store(str(folder))) + [table_name(format)] * (format != "jsonl")
    for name in (OUTPUT, ERRORS, MANIFEST, *tables):
        with suppress(OSError):
            status = os.fstat(sys.stdin.fileno()) if input == "-" else source.stat()
            if os.path.samestat(status, (out / name).stat()):
                raise UsageError(f"The results would replace {out / name}: choose another --out.")


def run_job(
    runner: LocalRunner,
    files: Sequence[InputFile],
    options: JobOptions,
    on_progress: Callable[[Manifest], None] = lambda _: None,
    *,
    overwrite: bool = False,
    on_move: Callable[[Path], None] = lambda _: None,
) -> Manifest:
    """Run the job to its end, and put its three files in `runner.out`.

    Another job's answers there are discarded if `overwrite`, and else `on_move` hears where to.
    """
    services = Services(Settings.load(store=str(runner.store)).model_copy(update={"redis": None}))
    services.check()
    store = services.store
    reusing.check(options.reuse, runner.out)
    command = Command(store, _new_id(), files, options, runner.machine)
    job, found = command.job, _find_earlier(command, runner)
    own_ids = {job.id, found.id} if found else {job.id}
    if not found:
        reusing.attach(store, job, runner.out, overwrite)
    for folder in previous.make_way(runner.out, own_ids, overwrite and not command.is_unsure):
        on_move(folder)
    if found:
        previous.take_back(found, runner.out)
        job = _updated(store, catalog.load(store, found.id), command.job, runner.out, overwrite)
        job = _continuation(services, job, runner.out, overwrite)
    else:
        start(services, job)
    if not (manifest := final_manifest(store, job.id)):
        previous.remove_files(runner.out)
    for job_id in own_ids - {job.id}:
        store.delete_folder(job_key(job_id, ""))
    previous.index_only(store, job)
    if not manifest:
        manifest = _run_to_end(services, runner, job, on_progress)
    downloads.download_final(store, manifest, runner.out)
    catalog.retire(store, job)
    return manifest


def _run_to_end(
    services: Services, runner: LocalRunner, job: Job, on_progress: Callable[[Manifest], None]
) -> Manifest:
    """Run the job, restarting a runner that is killed for as long as that makes progress."""
    reader = ProgressReader(services.store, job)
    fruitless, recorded = 0, -1
    while True:
        runner.begin(job.options.queue)
        status = None
        while status is None:
            on_progress(read_current_manifest(services.store, reader))
            status = runner.wait(_PROGRESS_SECONDS)
        if status >= 0:
            break
        # A signal killed it. If a request did that, the next runners will isolate it.
        before, recorded = recorded, reader.snapshot().counts.lines
        fruitless = 0 if recorded > before else fruitless + 1
        if fruitless > MAX_FRUITLESS_RESTARTS:
            break
        runner.restart()
    runner.stop()  # the model's memory is free before assembly needs any
    progress = reader.snapshot()
    if manifest := ending.end_job(services, progress, force=True):
        return manifest
    reason = progress.hand_back_reason() or f"The runner stopped early (exit status {status})."
    raise BatchmillError(f"{reason} The same command resumes the job.")


def _find_earlier(command: Command, runner: LocalRunner) -> LocalJob | None:
    """The job to go on with, in the folder or set aside. One with answers is preferred."""
    candidates = []
    for found in [*previous.jobs_in(runner.out), *previous.jobs_set_aside(runner.out)]:
        with suppress(BatchmillError):  # a damaged job is set aside like any other
            job = catalog.load(found.store, found.id)
            if command.repeats(job) or command.has_requests_of(job):
                origins = found.manifest().provenance
                rank = not origins, not command.repeats(job), -job.created_at
                candidates.append((rank, found, job, origins))
    for _, found, job, origins in sorted(candidates, key=lambda candidate: candidate[0]):
        if command.repeats(job) or (origins and command.answers_like(job, origins, runner.ask)):
            with suppress(UnknownFormat, FileNotFoundError):
                shard_files.restore_shards(found.store, job, command.job)
                if _is_whole(found.store, job):
                    return found
    return None


def _is_whole(store: Store, job: Job) -> bool:
    """Whether the job can still give each line its answer. Damage may raise instead."""
    manifest = final_manifest(store, job.id)
    if manifest is None:
        shard_files.check_input(store, job)
        return not transitions.read_state(store, job).damage
    for name, facts in manifest.files.items():
        with Path(store.address, job.key(name)).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != facts.sha256:
                return False
    return INPUT_LOST.code not in manifest.error_counts


def _updated(store: Store, job: Job, staged: Job, out: Path, overwrite: bool) -> Job:
    """The job, with this command's labels, priority, expiry and `reuse`. No runner has it yet."""
    if job.digest == staged.digest:
        return job
    if job.options.expires_in != staged.options.expires_in:
        job.expires_at = staged.expires_at
    changes = staged.options.model_dump(include={"metadata", "expires_in"})
    job.options, job.digest = job.options.model_copy(update=changes), staged.digest
    job.origin |= staged.origin
    job.priority = staged.priority
    is_reuse_new = staged.options.reuse not in (None, job.options.reuse)
    job.options = job.options.model_copy(update={"reuse": staged.options.reuse})
    job.choose_format()
    if manifest := final_manifest(store, job.id):
        manifest.metadata, manifest.priority = job.options.metadata, job.priority
        store.put(job.key(MANIFEST), manifest.encode())
    elif is_reuse_new:
        reusing.attach(store, job, out, overwrite)
    for key in (job.work_key("job.json"), job.key("job.json")):
        store.put(key, job.encode())
    return job


def _continuation(services: Services, job: Job, out: Path, overwrite: bool) -> Job:
    """The job itself, or a retry of it if it ended with failures that may not recur."""
    manifest = final_manifest(services.store, job.id)
    if manifest is None or _WORTH_ANOTHER_TRY.isdisjoint(manifest.error_counts):
        return job
    retry = stage_retry(services.store, job, _new_id(), _WORTH_ANOTHER_TRY)
    retry.digest, retry.options, retry.origin = job.digest, job.options, job.origin | retry.origin
    reusing.attach(services.store, retry, out, overwrite)
    return start(services, retry)


def _new_id() -> str:
    return f"run_{new_token()}"
