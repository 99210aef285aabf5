"""Stores the job as `run` would, in a temporary store, and has each of its models measured."""

import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchmill.jobs import launch
from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.estimation.estimate import Estimate, Measurement, combine
from batchmill.jobs.inputs import InputFile
from batchmill.jobs.local import reusing
from batchmill.jobs.options import JobOptions
from batchmill.jobs.paths import cache_folder
from batchmill.jobs.records import parse_record
from batchmill.jobs.reuse import matching
from batchmill.jobs.state import catalog, model_identity, shard_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store, open_store
from batchmill.jobs.submit.intake import stage


def estimate(
    files: Sequence[InputFile],
    options: JobOptions,
    machine: Mapping[str, Any],
    workers: int = 1,
    price_per_hour: float | None = None,
    on_model: Callable[[str], None] = lambda _: None,
) -> Estimate:
    """Raises BatchmillError if no line could run."""
    history = reusing.named_by(options.reuse) if options.reuse else []
    with _temporary_folder() as folder:
        store, started_at = open_store(folder), time.monotonic()
        job = stage(store, "estimate", files, options, {})
        matching.attach(store, job, history)
        catalog.commit(store, job)
        intake_seconds = time.monotonic() - started_at
        if not job.shards:
            first = parse_record(next(shard_files.read_settled(store, job, 0)).text)
            assert first["error"]
            raise BatchmillError(
                f"No line can run. Line {first['line']}: {first['error']['message']}"
            )
        models = []
        for model, shards in sorted(Counter(shard.model for shard in job.shards).items()):
            on_model(model_identity.label(job.models, model))
            models.append((_measure(store, job, model, machine), shards))
    if all(part.problem for part, _ in models):
        raise BatchmillError(" ".join(part.problem or "" for part, _ in models))
    return combine(models, job.settled.lines, intake_seconds, workers, price_per_hour)


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It holds a copy of the input, and /tmp is often in memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="estimate-", dir=cache_folder())
    except OSError as error:
        reason = f"Cannot write to {cache_folder()}: {error.strerror}. Set BATCHMILL_CACHE."
        raise BatchmillError(reason) from None


def _measure(store: Store, job: Job, model: int, machine: Mapping[str, Any]) -> Measurement:
    order = {"store": store.address, "job": job.id, "model": model, "started_at": time.time()}
    command = launch.command(launch.ESTIMATOR, machine, **order)
    # The process ends with its standard input, should this one be killed.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            reply = process.stdout.readline()
            status = 0 if reply else process.wait()
        finally:
            process.kill()
    if status == -signal.SIGKILL:
        raise BatchmillError("The engine was killed, most likely for memory.")
    if not reply:
        raise BatchmillError(f"The engine crashed (exit status {status}).")
    if not reply.startswith(b"{"):
        raise BatchmillError(reply.decode(errors="replace").strip())
    return Measurement.model_validate_json(reply)
