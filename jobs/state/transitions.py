"""A job's state machine. No other module writes `JobState` or derives a status from it.

    status       entered by         meaning
    in_progress  create             Workers may lease its shards.
    cancelling   cancel             No further shard starts. Running ones are handed back.
    finalizing   claim_assembly     The outcome is fixed, and the result files are being written.
                                    A cancelled job stays `cancelling` during this step.
    completed    (the manifest)     Every line has a record.
    failed       (the manifest)     No model could be loaded, and no line succeeded.
    expired      (the manifest)     Some lines had not run by `expires_at`.
    cancelled    (the manifest)     It was cancelled before its outcome was fixed.

`delete` removes a job of any status. The other functions record facts and leave the status as it
is: `mark_started`, `pin_revision` and `halt_model` while the job runs; `extend_assembly`,
`correct_counts` and `record_damage` while it is finalizing; `mark_announced` after its end.

Each transition is one conditional write and is safe to repeat. Those that update the state raise
JobNotFound if the job has been deleted, and rebuild a damaged state first.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from batchmill.jobs.errors import Damaged, JobNotFound
from batchmill.jobs.records import LOAD_FAILURES, Problem
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import MANIFEST, Ending, FinalStatus, Job, JobState, work_folder
from batchmill.jobs.state.lease import read_lease
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.state.result_files import recount
from batchmill.jobs.store import Store
from batchmill.jobs.store.claim import TimedClaim

Status = Literal["in_progress", "finalizing", "cancelling", FinalStatus]


def status_of(state: JobState, has_files: bool) -> Status:
    """The status that users see. `has_files` says whether the result files are written."""
    if state.ending and has_files:
        return state.ending.status
    if state.cancelled_at is not None:
        return "cancelling"
    return "finalizing" if state.ending else "in_progress"


def read_state(store: Store, job: Job) -> JobState:
    return _found(job, JobState.read(store, job.state_key, partial(_rebuild, store, job)))


def has_state(store: Store, job: Job) -> bool:
    """A job without a state has been deleted, though some of its objects may remain."""
    return store.get(job.state_key) is not None


def create(store: Store, job: Job) -> None:
    """Store a staged job's first state. It takes effect once job.json exists."""
    store.create(job.state_key, JobState(halted=job.barred).encode())


def delete(store: Store, job_id: str, token: str) -> None:
    """This takes the id and the token, so that it also works when job.json cannot be read."""
    store.delete(f"{work_folder(job_id, token)}state.json")


def mark_started(store: Store, job: Job) -> JobState:
    """Record when a worker first took a shard."""

    def change(state: JobState) -> None:
        if state.started_at is None:
            state.started_at = time.time()

    return _update(store, job, change)


def pin_revision(store: Store, job: Job, model: int, revision: str) -> JobState:
    """Fix a model's revision for all workers. The first pin wins, so read the result's `pins`."""
    return _update(store, job, lambda state: state.pins.setdefault(model, revision))


def halt_model(store: Store, job: Job, model: int, problem: Problem) -> JobState:
    """Run no more lines of one model. Its remaining lines will fail with `problem`."""

    def change(state: JobState) -> None:
        if state.ending is None:
            state.halted.setdefault(model, problem)

    return _update(store, job, change)


def cancel(store: Store, job: Job) -> JobState:
    """Run no more lines. This has no effect once the outcome is fixed."""

    def change(state: JobState) -> None:
        if state.ending is None and state.cancelled_at is None:
            state.cancelled_at = time.time()

    return _update(store, job, change)


def claim_assembly(
    store: Store, progress: JobProgress, claim: TimedClaim, force: bool
) -> tuple[JobState, bool]:
    """Fix the outcome of a job that is over, and claim the writing of its result files.

    Returns the state, whose `assembler` says who has the claim, and whether an earlier assembler
    had fixed the outcome. `force` ignores leases and claims that have not yet run out.
    """
    is_takeover = False

    def change(state: JobState) -> None:
        nonlocal is_takeover
        if state.ending and store.get(progress.job.key(MANIFEST)):
            return
        is_free = progress.is_over(state) and claim.may_replace(state.assembler_until)
        if is_free or (force and not progress.runnable(state)):
            is_takeover = state.ending is not None
            state.ending = state.ending or _decide_ending(progress, state)
            state.assembler, state.assembler_until = claim.holder, claim.deadline()

    return _update(store, progress.job, change), is_takeover


def extend_assembly(store: Store, job: Job, claim: TimedClaim, until: float) -> None:
    """Move the claim's deadline, unless it has been replaced. A deadline of 0 releases it."""

    def change(state: JobState) -> None:
        if state.assembler == claim.holder:
            state.assembler_until = until

    _update(store, job, change)


def correct_counts(store: Store, job: Job, counts: Counts) -> None:
    """Replace the outcome's counts, when records were lost after it was fixed."""

    def change(state: JobState) -> None:
        if state.ending:
            state.ending.tally = counts

    _update(store, job, change)


def record_damage(store: Store, job: Job, damage: str) -> None:
    """Record why the result files cannot be written, for `status` and `doctor` to show."""

    def change(state: JobState) -> None:
        state.damage = damage

    _update(store, job, change)


def mark_announced(store: Store, job: Job) -> None:
    """Record that the job's webhook event is queued, so that no tick queues it again."""

    def change(state: JobState) -> None:
        state.is_announced = True

    _update(store, job, change)


def _update(store: Store, job: Job, change: Callable[[JobState], object]) -> JobState:
    return _found(job, JobState.update(store, job.state_key, change, partial(_rebuild, store, job)))


def _found(job: Job, state: JobState | None) -> JobState:
    if state is None:
        raise JobNotFound(job.id)
    return state


def _decide_ending(progress: JobProgress, state: JobState) -> Ending:
    job, counts = progress.job, progress.counts.model_copy(deep=True)
    unrun = {}
    for shard, lease in progress.unfinished.items():
        model, lines = job.shards[shard]
        problem = unrun[model] = job.why_not_run(state, model)
        assert problem is not None, "the job is not over"
        counts.count_failure(problem.code, lines - (lease.tally.lines if lease else 0))
    unloadable = sum(problem.code in LOAD_FAILURES for problem in state.halted.values())
    no_model_loads = 0 < unloadable == len(job.models)
    return Ending(
        status=_final_status(counts, state.cancelled_at is not None, no_model_loads),
        decided_at=time.time(),
        tally=counts,
        unfinished=progress.checkpoints(),
        unrun=unrun,
    )


def _final_status(counts: Counts, is_cancelled: bool, no_model_loads: bool) -> FinalStatus:
    if is_cancelled:
        return "cancelled"
    if "batch_expired" in counts.error_counts:
        return "expired"
    return "failed" if no_model_loads and not counts.completed else "completed"


def _rebuild(store: Store, job: Job) -> JobState:
    """Infer a damaged state from the leases and the result files.

    A running job's cancellation is lost, and its halted models are tried again.
    """
    state, counts = JobState(is_rebuilt=True, halted=dict(job.barred)), Counts()
    leases = store.map(lambda shard: read_lease(store, job, shard)[0], range(len(job.shards)))
    for shard, lease in zip(job.shards, leases, strict=True):
        if lease:
            state.started_at = job.created_at
            counts.add(lease.tally)
            for provenance in lease.tally.provenance.values():
                state.pins.setdefault(shard.model, provenance.revision)
    if store.get(job.key(MANIFEST)):
        counts.add(job.settled)
        with suppress(Damaged):
            counts, _ = recount(store, job, counts)
        codes = counts.error_counts
        no_model_loads = not LOAD_FAILURES.isdisjoint(codes)
        status = _final_status(counts, "batch_cancelled" in codes, no_model_loads)
        state.ending = Ending(
            status=status, decided_at=time.time(), tally=counts, unfinished={}, unrun={}
        )
    return state
