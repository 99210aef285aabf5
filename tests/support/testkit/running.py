"""A fleet worker's runner in a thread of the test's own process, over a folder store."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from batchmill.jobs.results.ending import end_job
from batchmill.jobs.state import catalog
from batchmill.jobs.state.progress import ProgressReader
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.runner import Runner
from testkit.services import eventually


@contextmanager
def running(client, server, lease_seconds=1.5, **settings):
    """Gives `until`, which waits for a condition, and raises whatever has killed the runner."""
    settings = client.settings.model_copy(update={"lease_seconds": lease_seconds, **settings})
    context = WorkerContext(
        "test", client.store, settings, "default", lambda it: end_job(client, it)
    )
    runner = Runner(context, server)

    def work():
        while not context.stopping:
            runner.drain()
            time.sleep(0.02)

    def until(condition):
        eventually(lambda: worker.done() or condition())
        assert not worker.done(), worker.result()

    with ThreadPoolExecutor(1) as thread:
        worker = thread.submit(work)
        try:
            yield until
        finally:
            context.stopping = True
    worker.result()
    server.close()


def hand_back_reason(client, job):
    """Why a worker gave a shard back, apart from whatever else `status` says the job waits for."""
    reader = ProgressReader(client.store, catalog.load(client.store, job))
    return reader.snapshot().hand_back_reason()


def run_to_end(client, server, job):
    with running(client, server) as until:
        until(lambda: client.status(job).is_finished)
    return list(client.results(job))
