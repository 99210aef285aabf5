"""Why a job waits. Whatever shows a job gets the reason from here, by way of its manifest."""

import time
from collections.abc import Collection, Iterator

from batchmill.jobs.options import DEFAULT_QUEUE
from batchmill.jobs.state import catalog, model_identity
from batchmill.jobs.state.heartbeat import LivingWorkers, WorkerInfo
from batchmill.jobs.state.job import MANIFEST, JobState, job_key
from batchmill.jobs.state.lease import ShardState
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.store import Store

_NAMES_SHOWN = 3


def why_waiting(
    progress: JobProgress, state: JobState, workers: LivingWorkers | None
) -> str | None:
    """Each present cause, or None if the job moves. `workers` is None where there is no fleet."""
    if progress.is_over(state):
        return state.damage or _why_unassembled(state, workers)
    if not progress.runnable(state):
        return (
            f"No more lines will run, but shards are still held by {_some(progress.holders())}. "
            "If that worker has died, the job ends once its leases have run out."
        )
    leases = {shard: progress.unfinished[shard] for shard in progress.runnable(state)}
    blocked = (lease.damage for lease in leases.values() if lease and lease.is_blocked())
    others = {shard: it for shard, it in leases.items() if not (it and it.is_blocked())}
    causes = [*_why_idle(progress, state, others, workers), next(blocked, None)]
    return " ".join(filter(None, causes)) or None


def why_unserved(store: Store, living: Collection[WorkerInfo]) -> list[str]:
    """The advice for each queue that has an unfinished job and no worker."""
    served, queues = {worker.queue for worker in living}, set[str]()
    for listing, _ in catalog.active(store):
        if listing.queue not in served | queues and not store.get(job_key(listing.id, MANIFEST)):
            queues.add(listing.queue)
    return [no_worker(queue) for queue in sorted(queues)]


def awaits_tick(workers: LivingWorkers) -> str:
    """What to do about work that is a tick's. The workers of any queue tick."""
    if workers.on(None):
        return "The next tick will do it."
    return "No worker is running: run `batchmill tick`."


def _why_unassembled(state: JobState, workers: LivingWorkers | None) -> str | None:
    if workers is None or (state.ending and time.time() < state.assembler_until):
        return None
    if state.ending:
        return f"The process that was writing its result files has stopped. {awaits_tick(workers)}"
    if workers.on(None) and state.cancelled_at is None:
        return None  # every job passes through this state for a moment
    return f"Its result files have yet to be written. {awaits_tick(workers)}"


def _why_idle(
    progress: JobProgress,
    state: JobState,
    leases: dict[int, ShardState | None],
    workers: LivingWorkers | None,
) -> Iterator[str | None]:
    """Why these shards do not run. What a worker said as it handed one back may be out of date."""
    job = progress.job
    running = {job.shards[shard].model for shard, it in leases.items() if it and it.is_running()}
    idle = {shard: it for shard, it in leases.items() if job.shards[shard].model not in running}
    handed_back = max(
        (lease for lease in idle.values() if lease and lease.waiting_reason),
        key=lambda lease: (not lease.is_held(), lease.written_at),
        default=None,
    )
    present = None
    if idle and not running:
        present = _why_held(progress, idle)
        if workers and not progress.holders():
            is_paused = handed_back is not None and not handed_back.is_free()
            present = _why_unclaimed(progress, state, idle, workers, is_paused)
    yield present
    if handed_back and handed_back.waiting_reason:
        yield ("Earlier: " if present else "") + handed_back.waiting_reason


def _why_held(progress: JobProgress, leases: dict[int, ShardState | None]) -> str | None:
    job = progress.job
    models = {
        lease.awaited(): model_identity.label(job.models, job.shards[shard].model)
        for shard, lease in reversed(leases.items())
        if lease and lease.awaited()
    }
    if model := models.get("load"):
        return f"The model {model} is loading."
    if model := models.get("switch"):
        return f"A worker will load {model} once it has finished the lines of another model."
    return None


def _why_unclaimed(
    progress: JobProgress,
    state: JobState,
    shards: Collection[int],
    workers: LivingWorkers,
    is_paused: bool,
) -> str | None:
    job, queue = progress.job, progress.job.options.queue
    if not (living := workers.on(queue)):
        return no_worker(queue)
    if not (living := [worker for worker in living if worker.reads_format >= job.format]):
        return f"The job needs a later release than the workers of the queue {queue!r} have."
    able: list[WorkerInfo] = []
    for model in sorted({job.shards[shard].model for shard in shards}):
        locations = job.locations(state, model)
        if not (allowed := [worker for worker in living if worker.allows(locations)]):
            return (
                f"No worker of the queue {queue!r} may load "
                f"{model_identity.label(job.models, model)}: see their BATCHMILL_MODELS."
            )
        able += allowed
    if is_paused or not all(set(worker.jobs) - {job.id} for worker in able):
        return None
    others = {other for worker in able for other in worker.jobs} - {job.id}
    return f"The workers of the queue {queue!r} are busy with {_some(others)}."


def no_worker(queue: str) -> str:
    flag = "" if queue == DEFAULT_QUEUE else f" --queue {queue}"
    return f"No worker serves the queue {queue!r}: start one with `batchmill worker{flag}`."


def _some(names: Collection[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
