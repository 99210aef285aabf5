"""Stops a runner: it hands its shards back, and its process ends in time whatever hangs."""

import os
import signal
import threading
import time
from collections.abc import Iterable

from batchmill.worker.runner.claimer import ShardClaimer
from batchmill.worker.runner.context import WorkerContext

_HAND_BACK_SECONDS = 6  # how long a stopping runner waits for the store
_EXIT_SECONDS = 8.5
_POLL_SECONDS = 0.05


def stop_on(
    signals: Iterable[signal.Signals],
    context: WorkerContext,
    claimer: ShardClaimer,
    changed: threading.Event,
) -> None:
    def watchdog() -> None:
        while not context.stopping:
            time.sleep(0.2)
        deadline = time.monotonic() + _EXIT_SECONDS
        hand_back_all(claimer, changed)  # the main thread may be stuck in a call
        time.sleep(max(deadline - time.monotonic(), 0))
        os._exit(0)  # no other call ends a process from a thread that is not the main one

    for number in signals:
        signal.signal(number, lambda *_: context.stop())
    threading.Thread(target=watchdog, daemon=True).start()


def hand_back_all(claimer: ShardClaimer, changed: threading.Event) -> None:
    claimer.wake()
    deadline = time.monotonic() + _HAND_BACK_SECONDS
    while claimer.is_busy and time.monotonic() < deadline:
        changed.clear()
        for leased in claimer.shards:
            leased.hand_back()
        changed.wait(_POLL_SECONDS)
