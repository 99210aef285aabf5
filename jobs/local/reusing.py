"""The earlier answers that `run` takes: those that `--reuse` names, and those in its folder."""

from pathlib import Path

from batchmill.jobs.reuse import earlier, matching
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store, open_store


def attach(store: Store, job: Job, out: Path, overwrite: bool) -> None:
    """Nobody asked for the folder's answers, so they serve only if this run would give the same."""
    named = []
    if job.options.reuse:
        address = Settings.load().store
        shared = open_store(address) if address else None
        named = earlier.named(shared, job.options.reuse, may_be_folder=True)
    found = [] if overwrite else earlier.in_folder(out)
    # The job that a retry continues has already given it all its answers.
    others = [it for it in found if it.job.id != job.origin.get("retry_of")]
    matching.attach(store, job, named, [it._replace(needs_same_fingerprint=True) for it in others])
