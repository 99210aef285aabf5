"""The process behind `batchmill worker`. It adds three threads to the runner's own:

celery     receives the task that wakes the main thread (only with Redis)
heartbeat  keeps the worker's entry in the store fresh
tick       takes in the inbox, and does the fleet's periodic work
"""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from batchmill.jobs import errors, inbox, logs
from batchmill.jobs.broker.queues import Queues
from batchmill.jobs.client import Client
from batchmill.jobs.options import check_name
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.state.job import MANIFEST, Job
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.jobs.store.versioned import new_token
from batchmill.jobs.tick import Tick
from batchmill.jobs.webhooks import webhook
from batchmill.worker.engine.settings import FallbackRefused, MachineOptions
from batchmill.worker.entrypoints.celery_app import Consumer, create_app
from batchmill.worker.entrypoints.metrics import serve_metrics
from batchmill.worker.errors import UnusableMachine
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.runner import Runner
from batchmill.worker.serving.devices import check_machine
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import ModelServer
from batchmill.worker.sources import cache

T = TypeVar("T")

_POLL_SECONDS = 1.0  # how often a worker polls the inbox, or without Redis the store
_WAKE_SECONDS = 0.1  # how soon an idle worker notices a signal
_IDLE_SHARE = 0.05  # the pause between polls of S3, as a share of the time spent idle
_SLOWEST_TICK_PERIODS = 4


class Worker:
    def __init__(self, client: Client, server: ModelServer, queue: str) -> None:
        host = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname())
        name = f"{host}-{os.getpid()}-{new_token()[:4]}"
        self.context = WorkerContext(name, client.store, client.settings, queue, self._end_job)
        self.runner = Runner(self.context, server)
        self._client = client
        self._period = client.settings.lease_seconds / 2
        self._started_at = time.time()
        self._worked_at = time.monotonic()
        self._woken = threading.Event()
        self._drained = threading.Event()
        self._tick_now = threading.Event()
        self._tick_lock = threading.Lock()
        self._exiting = threading.Event()

    def work(self, exit_when_idle: float | None) -> None:
        context, url = self.context, self._client.settings.redis
        self._write_heartbeat()
        consumer = None
        if url:
            consumer = Consumer(create_app(url, context.queue, self._on_wake), context.name)
        heartbeat = threading.Thread(target=self._heartbeat_loop, daemon=True)
        heartbeat.start()
        self._tick_lock.acquire()  # until the first tick has ended
        threading.Thread(target=self._tick_loop, daemon=True).start()
        logs.info("worker_started", "The worker is ready.", queue=context.queue)
        self._serve(exit_when_idle)
        self._exiting.set()
        self._drained.set()
        if consumer:
            consumer.stop(timeout=1.5)
        with self._tick_lock:
            self._tick()
        webhook.finish_calls(lambda: self.context.stopping)
        heartbeat.join()
        logs.info("worker_stopped", "The worker has stopped.")

    def _serve(self, exit_when_idle: float | None) -> None:
        idle_since = time.monotonic()
        poll_at = check_at = 0.0
        while not self.context.stopping:
            if self._woken.wait(_WAKE_SECONDS) or time.monotonic() >= poll_at:
                if self._drain():
                    idle_since = time.monotonic()
                shortest = self._period if self._client.queues else _POLL_SECONDS
                poll_at = time.monotonic() + self._pause(shortest, self._period)
            if exit_when_idle is not None and time.monotonic() >= check_at:
                # A tick may be about to bring work, such as the job of an evaluation's judge.
                is_ticking = self._tick_now.is_set() or self._tick_lock.locked()
                if self._is_needed():
                    idle_since = time.monotonic()
                elif not is_ticking and time.monotonic() - idle_since >= exit_when_idle:
                    return
                check_at = time.monotonic() + min(max(exit_when_idle / 4, 0.2), self._period)

    def _pause(self, shortest: float, longest: float) -> float:
        """S3 charges for each listing, so an idle worker without Redis polls it ever less often."""
        is_polling = not self._client.queues and self._client.store.address.startswith("s3://")
        is_idle = is_polling and not self.runner.claimer.shards
        idle = time.monotonic() - self._worked_at if is_idle else 0
        return max(shortest, min(idle * _IDLE_SHARE, longest))

    def _drain(self) -> bool:
        """Run every shard that can be claimed, and then drop the tasks that were queued before."""
        queue, name = self.context.queue, self.context.name
        has_worked = False
        self._try_redis(lambda queues: queues.mark_busy(queue, name, True))
        while not self.context.stopping:
            self._woken.clear()
            stale = self._try_redis(lambda queues: queues.length(queue))
            if not self.runner.drain():
                break
            has_worked, self._worked_at = True, time.monotonic()
        if not self.context.stopping:
            self._try_redis(lambda queues: queues.drop(queue, stale or 0))
        self._try_redis(lambda queues: queues.mark_busy(queue, name, False))
        self._drained.set()
        return has_worked

    def _on_wake(self) -> None:
        """The Celery task. While it lasts, this worker leaves further messages to others."""
        self._drained.clear()
        self._woken.set()
        if not self._exiting.is_set():
            self._drained.wait()

    def _try_redis(self, call: Callable[[Queues], T]) -> T | None:
        """Returns None if there is no Redis or it is down: a worker can do without it."""
        with suppress(errors.QueueUnavailable):
            return call(self._client.queues) if self._client.queues else None
        return None

    def _is_needed(self) -> bool:
        """Whether the queue has a job that this worker can advance, or the inbox may bring one."""
        if self._try_redis(inbox.backlog):
            return True
        try:
            listings = catalog.active(self._client.store, self.context.queue)
            return any(self._can_advance(listing) for listing, _ in listings)
        except errors.StoreError:
            return True

    def _can_advance(self, listing: catalog.Listing) -> bool:
        store, claimer = self._client.store, self.runner.claimer
        with suppress(errors.UnknownFormat, errors.JobNotFound):
            job = None if claimer.has_declined(listing) else catalog.resolve(store, listing)
            if job is None or store.get(job.key(MANIFEST)):
                return False
            state = transitions.read_state(store, job)
            reader = ProgressReader(store, job)
            is_stuck = claimer.was_stuck(listing) and reader.snapshot().is_stuck(state)
            return not (is_stuck or state.damage)
        return False

    def _end_job(self, progress: JobProgress) -> None:
        if end_job(self._client, progress, lambda: self.context.stopping, retire=True):
            self._tick_now.set()  # for the webhook, and for whatever was waiting on this job

    def _tick_loop(self) -> None:
        self._tick()
        self._tick_lock.release()
        tick_at = time.monotonic() + self._period
        while not self._exiting.is_set():
            is_wanted = self._tick_now.wait(min(_POLL_SECONDS, self._period))
            self._tick_now.clear()
            if time.monotonic() >= tick_at:
                pause = self._pause(self._period, _SLOWEST_TICK_PERIODS * self._period)
                tick_at = time.monotonic() + pause
                is_wanted = is_wanted or self._is_our_turn()
            if is_wanted or self._try_redis(inbox.has_new):
                started_at = time.monotonic()
                with self._tick_lock:
                    self._tick()
                # A stream of small jobs must not keep this thread busy, at the engine's expense.
                self._exiting.wait(min(4 * (time.monotonic() - started_at), self._period))

    def _is_our_turn(self) -> bool:
        """However many workers there are, one of them ticks in each period."""
        seconds = self._period * 0.9
        return self._try_redis(lambda queues: queues.take_turn("tick", seconds)) is not False

    def _tick(self) -> None:
        try:
            for trouble in Tick(self._client, lambda: self.context.stopping).run().troubles:
                logs.warning("tick_incomplete", trouble)
        except Exception:
            logs.fault("tick_fault", "A tick failed.")

    def _heartbeat_loop(self) -> None:
        while not self._exiting.wait(self._period):
            with suppress(errors.StoreError):
                self._write_heartbeat()
        with suppress(errors.StoreError):
            self._client.store.delete(self._info().key)

    def _write_heartbeat(self) -> None:
        info = self._info()
        self._client.store.put(info.key, info.encode())

    def _info(self) -> WorkerInfo:
        shards, loaded = self.runner.claimer.shards, self.runner.switcher.loaded
        counts, _ = self.context.totals()
        return WorkerInfo(
            name=self.context.name,
            queue=self.context.queue,
            started_at=self._started_at,
            seen_at=time.time(),
            until=time.time() + 3 * self._period,
            model=loaded[0].name if loaded else None,
            device=loaded[1].device if loaded else None,
            warnings=self.runner.switcher.warnings,
            jobs=sorted({leased.job.id for leased in shards}),
            shards=len(shards),
            lines=counts.lines,
            completion_tokens=counts.completion_tokens - counts.copied_completion_tokens,
            reads_format=Job.newest_format,
            may_load=tuple(self.context.settings.model_patterns()),
        )


def main(make_server: Callable[[MachineOptions], ModelServer] = EngineServer) -> NoReturn:
    options = json.loads(sys.argv[1])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # no lease is held yet
    machine = MachineOptions(**options["machine"])
    server = make_server(machine)
    status = 0
    try:
        cache.bound()  # a wrong one would make every job wait
        with suppress(FallbackRefused):  # it stays, so that jobs show the reason
            check_machine(machine)
        client = Client()
        worker = Worker(client, server, check_name(options["queue"], "queue name"))
        logs.use_json(worker=worker.context.name)
        client.check()
        if address := options.get("metrics"):
            serve_metrics(address, worker.context, worker.runner)
        worker.runner.stop_on(signal.SIGTERM, signal.SIGINT)
        worker.work(options.get("exit_when_idle"))
    except (errors.BatchmillError, UnusableMachine) as error:
        print(error, file=sys.stderr)
        status = 2 if isinstance(error, errors.UsageError) else 1
    except Exception:
        logs.fault("worker_fault", "The worker failed.")
        status = 1
    server.close()
    os._exit(status)  # an orderly exit would wait for threads that hang on a dead server


if __name__ == "__main__":
    main()
