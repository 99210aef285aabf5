"""Starts the worker's processes. Jobs never import the worker, and this imports nothing slow."""

import fcntl
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from batchmill.jobs.errors import BatchmillError

LOCAL_RUNNER = (sys.executable, "-P", "-m", "batchmill.worker.local")
FLEET_WORKER = (sys.executable, "-P", "-m", "batchmill.worker.fleet")
STATE_FOLDER = ".batchmill"
_LOCK_PATIENCE_SECONDS = 10  # the runner of a killed `run` needs a moment to notice


def worker_command(
    machine: Mapping[str, Any],
    queue: str = "default",
    exit_when_idle: float | None = None,
    metrics_host: str = "127.0.0.1",
    metrics_port: int | None = None,
) -> list[str]:
    """The worker takes its settings from the environment."""
    order = {
        "machine": machine,
        "queue": queue,
        "exit_when_idle": exit_when_idle,
        "metrics_host": metrics_host,
        "metrics_port": metrics_port,
    }
    return [*FLEET_WORKER, json.dumps(order)]


class LocalRunner:
    """A runner on a private folder store within `out`. Its engine starts at once."""

    def __init__(self, out: Path, machine: Mapping[str, Any]) -> None:
        self.out = out
        self.machine = machine
        self.store = out.absolute() / STATE_FOLDER
        self._lock = self._take_lock()
        self._process = self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reap()
        os.close(self._lock)

    def restart(self) -> None:
        self._reap()
        self._process = self._spawn()

    def begin(self, queue: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{queue}\n".encode())
            self._process.stdin.flush()

    def wait(self, timeout: float) -> int | None:
        """Its exit status, if it ends in time. Unlike Popen.wait, this does not poll."""
        assert self._process.stdout
        if select.select([self._process.stdout], [], [], timeout)[0]:
            if not (noise := os.read(self._process.stdout.fileno(), 1 << 16)):
                return self._process.wait()
            sys.stderr.write(noise.decode(errors="replace"))
        return self._process.poll()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        order = json.dumps({"machine": self.machine, "store": str(self.store)})
        return subprocess.Popen(
            [*LOCAL_RUNNER, order],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # carries nothing: it closes when the runner ends
            pass_fds=[self._lock],
        )

    def _reap(self) -> None:
        """If the runner is at work, it checkpoints first."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()

    def _take_lock(self) -> int:
        try:
            self.store.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.store / "lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise BatchmillError(f"Cannot write to {self.out}: {error.strerror}.") from None
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            time.sleep(0.05)
        os.close(lock)
        raise BatchmillError(f"Another `batchmill run` is writing to {self.out}.")
