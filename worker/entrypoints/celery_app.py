"""The Celery app. Its one task, `batchmill.wake`, wakes the runner and lasts while that is busy.

A task carries no work: the runner claims shards from the store, and leases take the place of
Celery's retries and results. `batchmill worker` embeds the Celery worker, so `celery -A` and Flower
do not apply. jobs/broker/queues.py sends the tasks.
"""

import os
import ssl
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import redis
from celery import Celery
from celery.worker import state
from kombu import Queue

from batchmill.jobs import logs
from batchmill.jobs.broker.queues import WAKE_TASK, queue_key


def create_app(url: str, queue: str, on_wake: Callable[[], None]) -> Celery:
    # Celery would prefer these to our settings, and they are another application's.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    app = Celery("batchmill", fixups=[])
    app.conf.update(
        **broker_settings(url),
        task_default_queue=queue_key(queue),
        task_queues=[Queue(queue_key(queue), no_declare=True)],  # a plain list, with no bindings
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
        broker_transport_options={
            "socket_timeout": 30,
            "socket_connect_timeout": 5,
            # Its keys are shared with other applications, whose tasks it would deliver again.
            "ack_emulation": False,
        },
    )

    def wake() -> None:
        on_wake()

    app.task(name=WAKE_TASK, shared=False)(wake)
    return app


class Consumer:
    """A Celery worker in a background thread, which starts at once."""

    def __init__(self, app: Celery, name: str) -> None:
        self._app = app
        self._name = name
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._consume, daemon=True)
        app.set_default()  # the thread looks its tasks up in the default app
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        state.should_stop = 0  # Celery's own signal handlers stop a worker in this way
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


def broker_settings(url: str) -> dict[str, Any]:
    """Read a URL as redis-py does, and return Celery's settings. Kombu reads URLs differently."""
    pool = redis.ConnectionPool.from_url(url)
    given = pool.connection_kwargs
    login = ":".join(quote(given.get(name) or "", safe="") for name in ("username", "password"))
    database = given.get("db", 0)
    if "path" in given:
        path = quote(given["path"])
        return {"broker_url": f"redis+socket://{login}@{path}?virtual_host={database}"}
    host = given.get("host", "localhost")
    place = f"{f'[{host}]' if ':' in host else host}:{given.get('port', 6379)}"
    tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
    uses_tls = pool.connection_class is redis.SSLConnection
    return {
        "broker_url": f"redis://{login}@{place}/{database}",
        "broker_use_ssl": uses_tls and {"ssl_cert_reqs": ssl.CERT_REQUIRED} | tls,
    }
