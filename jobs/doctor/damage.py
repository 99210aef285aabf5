"""Finds what cannot be read in a store, for `doctor` and the dashboard.

Reading rebuilds whatever can be rebuilt, so only what needs a person is reported.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice

from batchmill.jobs import evaluation, files
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.errors import Damaged, InputRefused, JobNotFound, UnknownFormat, Unreadable
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.schedules import registry, starting
from batchmill.jobs.state import catalog, leftovers, row_files, shard_files, transitions
from batchmill.jobs.state.job import MANIFEST, Job
from batchmill.jobs.state.lease import read_lease
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store import Store

NEWEST = 200  # how many finished things of each kind a thorough search looks at

_Check = tuple[str, str, Callable[[], object]]  # a kind, a name, and a call that reads the thing


def find_damage(store: Store, *, thorough: bool = False) -> Iterator[Unreadable]:
    """`thorough` also reads unfinished jobs' objects, and checks the newest finished things."""
    schedules = registry.listing(store)
    yield from (schedule for schedule in schedules if isinstance(schedule, Unreadable))
    for leftover in leftovers.pending(store):
        message = f"{store.address}/{leftover.folder} could not be deleted. Each tick tries again."
        yield Unreadable("clean-up", leftover.job_id, message)
    checks = list(_quick_checks(store))
    if thorough:
        checks += _thorough_checks(store, schedules)
    yield from dict.fromkeys(filter(None, map(_finding_of, checks)))


def _finding_of(check: _Check) -> Unreadable | None:
    kind, name, read = check
    try:
        with suppress(JobNotFound):
            read()
    except UnknownFormat as error:
        return Unreadable.of(kind, name, error)
    return None


def _quick_checks(store: Store) -> Iterator[_Check]:
    for listing, _ in catalog.active(store):
        yield "job", listing.id, partial(_check_progress, store, listing)
    for run_id in evaluation.unfinished(store):
        yield "evaluation", run_id, partial(queued.read_active_run, store, run_id)


def _thorough_checks(store: Store, schedules: Iterable[object]) -> Iterator[_Check]:
    job_ids = [listing.id for listing, _ in catalog.active(store)]
    job_ids += [job_id for job_id, _ in islice(catalog.created(store), NEWEST)]
    for job_id in dict.fromkeys(job_ids):
        yield "job", job_id, partial(_check_job, store, job_id)
    for run_id in evaluation.unfinished(store):
        yield "evaluation", run_id, partial(_check_plan, store, run_id)
    for summary in islice(runs.recent(store), NEWEST):
        yield "evaluation", summary.id, partial(_check_report, store, summary.id)
    for file in islice(files.listing(store, "batch", None, oldest=False), NEWEST):
        yield "upload", file.id, partial(_check_length, store, file.key, file.bytes)
    for key in islice(dead_letters.keys(store), NEWEST):
        yield "rejection", key, partial(dead_letters.Rejection.read, store, key)
    for schedule in schedules:
        if isinstance(schedule, registry.Schedule):
            yield "schedule", schedule.name, partial(_check_copies, store, schedule)


def _check_progress(store: Store, listing: catalog.Listing) -> None:
    """Raises the damage that a worker or an assembler has met."""
    job = catalog.resolve(store, listing)
    if job and not final_manifest(store, job.id):
        state = transitions.read_state(store, job)
        if state.damage:
            raise Damaged(state.damage)
        for shard in ProgressReader(store, job).snapshot().blocked(state):
            shard_files.read_shard(store, job, shard)


def _check_job(store: Store, job_id: str) -> None:
    job = catalog.load(store, job_id)
    if manifest := final_manifest(store, job_id):
        for name, facts in manifest.files.items():
            _check_length(store, job.key(name), facts.bytes, may_be_deleted=True)
        _check_row_lengths(store, job)
    else:
        transitions.read_state(store, job)
        if catalog.is_unlisted(store, job):
            catalog.mark_active(store, catalog.Listing.of(job))
        try:
            _check_objects(store, job)
        except Damaged:
            transitions.read_state(store, job)
            if store.get(job.key(MANIFEST)) is None:  # else it has ended, and dropped its records
                raise


def _check_objects(store: Store, job: Job) -> None:
    def check_checkpoints(shard: int) -> None:
        lease = read_lease(store, job, shard)[0]
        for name in lease.checkpoints if lease else ():
            try:
                shard_files.read_checkpoint(store, job, shard, name)
            except Damaged as damage:
                raise Damaged(f"{damage} Its lines will run again, or need a `retry`.") from None

    shard_files.check_input(store, job)
    for part in row_files.parts_of(job):
        row_files.read_part(store, job, part)
    store.map(check_checkpoints, range(len(job.shards)))


def _check_row_lengths(store: Store, job: Job) -> None:
    """One listing finds the parts that are gone or cut short, and reading them names the fault."""
    parts = row_files.parts_of(job)
    sizes = {it.key: it.size for it in store.entries(job.work_key("rows/"))} if parts else {}
    for part in parts:
        if not job.checksums[part.name].startswith(f"{sizes.get(job.work_key(part.name))}-"):
            row_files.read_part(store, job, part)


def _check_plan(store: Store, run_id: str) -> None:
    if progress := queued.read_active_run(store, run_id):
        queued.read_plan(store, run_id, progress.plan)


def _check_report(store: Store, run_id: str) -> None:
    if run := runs.find(store, run_id):
        for result in run.report.results:
            run.outcomes(result.model, result.task)


def _check_copies(store: Store, schedule: registry.Schedule) -> None:
    for address in schedule.copies:
        for file in starting.files_at(store, schedule, address):
            try:
                with closing(file.open()) as stream:
                    while stream.read(1 << 20):
                        pass
            except (InputRefused, Damaged) as error:
                raise Damaged(f"{error} Add the schedule again with --replace.") from None


def _check_length(store: Store, key: str, size: int, may_be_deleted: bool = False) -> None:
    """A file's content is verified whenever it is used, and may be too large to read here."""
    found = store.size_of(key)
    if found != size and not (found is None and may_be_deleted):
        has = "has been deleted" if found is None else f"is damaged: it should have {size:,} bytes"
        raise Damaged(f"{store.address}/{key} {has}.")
