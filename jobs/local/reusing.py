"""The earlier answers that `run` takes: those that `--reuse` names, and those in its folder."""

from pathlib import Path

from batchmill.jobs.errors import InputRefused
from batchmill.jobs.reuse import earlier, matching
from batchmill.jobs.reuse.earlier import EarlierJob
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store, open_store


def check(reuse: str | None, out: Path) -> None:
    """Refuse a wrong name before the input is read. A job that has its copies needs it no more."""
    if reuse and all(it.job.options.reuse != reuse for it in earlier.in_folder(out)):
        named_by(reuse)


def attach(store: Store, job: Job, out: Path, overwrite: bool) -> None:
    """Nobody asked for the folder's answers, so they serve only if this run would give the same."""
    named = []
    try:
        named = named_by(job.options.reuse) if job.options.reuse else []
    except InputRefused:
        if not job.is_retry:  # its job could be resumed without that name, and so can it
            raise
    found = [] if overwrite else earlier.in_folder(out)
    # The job that a retry continues has already given it all its answers.
    others = [it for it in found if it.job.id != job.origin.get("retry_of")]
    matching.attach(store, job, named, [it._replace(needs_same_fingerprint=True) for it in others])


def named_by(reuse: str) -> list[EarlierJob]:
    address = Settings.load().store
    return earlier.named(open_store(address) if address else None, reuse, may_be_folder=True)
