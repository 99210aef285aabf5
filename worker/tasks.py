"""The Celery side of a worker: one task, which wakes the runner and lasts while that is busy."""

import threading
from collections.abc import Callable
from urllib.parse import parse_qs, urlsplit

from celery import Celery
from celery.worker import state

from batchmill.jobs import logs
from batchmill.jobs.queue import WAKE_TASK, queue_key


def broker_url(url: str) -> str:
    """A redis-py URL as Kombu spells it."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        database = parse_qs(parts.query).get("db", ["0"])[0]
        return f"redis+socket://{parts.netloc}{parts.path}?virtual_host={database}"
    if parts.scheme == "rediss" and "ssl_cert_reqs" not in parts.query:
        return (
            f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"  # Kombu's default is none
        )
    return url


class Consumer:
    """A Celery worker in a background thread."""

    def __init__(self, url: str, queue: str, name: str, on_wake: Callable[[], None]) -> None:
        self._name = name
        self._stopping = threading.Event()
        self._app = Celery("batchmill", broker=broker_url(url))
        self._app.set_default()  # the consumer's thread looks its tasks up there
        self._app.conf.update(
            task_default_queue=queue_key(queue),
            task_ignore_result=True,
            accept_content=["json"],
            # Messages are acknowledged on arrival: leases, not redelivery, bring work back.
            task_acks_late=False,
            # With a multiplier of 1, an acknowledgement that fails blocks the worker for good.
            worker_disable_prefetch=True,
            worker_prefetch_multiplier=0,
            worker_enable_remote_control=False,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_transport_options={"socket_timeout": 30, "socket_connect_timeout": 5},
        )

        def wake() -> None:
            on_wake()

        self._app.task(name=WAKE_TASK, shared=False)(wake)
        self._thread = threading.Thread(target=self._consume, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        state.should_stop = 0
        self._thread.join(timeout)

    def _consume(self) -> None:
        # A malformed message on the list can end a Celery worker. The next one takes its place.
        while not self._stopping.is_set():
            try:
                self._app.WorkController(
                    hostname=self._name,
                    pool_cls="solo",
                    concurrency=1,
                    without_mingle=True,
                    without_gossip=True,
                    without_heartbeat=True,
                ).start()
            except Exception:
                logs.fault("consumer_fault", "The Celery consumer ended.")
            self._stopping.wait(1)
