"""The worker's programs. `jobs` never imports `worker`, so it starts them as processes."""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NoReturn

from batchmill.jobs.errors import BatchmillError

_PYTHON = (sys.executable, "-P", "-m")
# Each of these takes its options as one JSON argument, and its settings from the environment.
LOCAL_RUNNER = (*_PYTHON, "batchmill.worker.entrypoints.run")
FLEET_WORKER = (*_PYTHON, "batchmill.worker.entrypoints.fleet")
DOCTOR = (*_PYTHON, "batchmill.worker.entrypoints.doctor")
BENCH = (*_PYTHON, "batchmill.worker.bench")
ESTIMATOR = (*_PYTHON, "batchmill.worker.estimation")
VALIDATOR = (*_PYTHON, "batchmill.worker.entrypoints.validate")  # takes the job's date
LM_EVAL = (*_PYTHON, "batchmill.worker.harness")  # takes lm-evaluation-harness's own arguments

STATE_FOLDER = ".batchmill"
PREVIOUS = "previous"  # holds the jobs that `run` has set aside
MAX_FRUITLESS_RESTARTS = 15  # above MAX_LOAD_ATTEMPTS in worker/runner/policy.py
_LOCK_TIMEOUT_SECONDS = 10  # the runner of a killed `run` needs a moment to notice


def command(program: Sequence[str], machine: Mapping[str, Any], **options: object) -> list[str]:
    return [*program, json.dumps({"machine": machine, **options})]


def replace_process(command: Sequence[str]) -> NoReturn:
    """The program keeps this process's id, so that signals reach it directly."""
    os.execv(command[0], list(command))


class LocalRunner(AbstractContextManager["LocalRunner"]):
    """A runner process on a private folder store within `out`. Its engine starts at once.

    worker/entrypoints/run.py describes the protocol on the socket between the two processes.
    A runner that `is_temporary` hears no Ctrl-C, and deletes `out` once this process is gone.
    """

    def __init__(self, out: Path, machine: Mapping[str, Any], is_temporary: bool = False) -> None:
        self._is_temporary = is_temporary
        self.out = out
        self.machine = machine
        self.store = out.absolute() / STATE_FOLDER
        self._lock = self._take_lock()
        self._start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        os.close(self._lock)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """End the processes, and keep the folder's lock. To repeat this is harmless."""
        with suppress(OSError):  # a forked child may hold the socket open
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()  # the runner then checkpoints and exits
        self._process.wait()

    def restart(self) -> None:
        self.stop()
        self._start()

    def ask(self, question: Mapping[str, Any]) -> Any:
        """Ask how a model loads here, before `begin`. Returns None if the runner dies of it."""
        self._send(json.dumps(question))
        with suppress(ConnectionError), self._socket.makefile() as replies:
            if reply := replies.readline():
                return json.loads(reply)
        self.restart()
        return None

    def begin(self, queue: str) -> None:
        self._send(queue)

    def wait(self, timeout: float) -> int | None:
        """Returns 0 once the runner has finished, its exit status if it dies, and else None."""
        if not select.select([self._socket], [], [], timeout)[0]:
            return None
        with suppress(ConnectionError):
            if self._socket.recv(1):
                return 0
        return self._process.wait()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        temporary = str(self.out) if self._is_temporary else None
        with theirs:
            self._process = subprocess.Popen(
                command(LOCAL_RUNNER, self.machine, store=str(self.store), temporary=temporary),
                stdin=theirs.fileno(),
                stdout=2,
                pass_fds=[self._lock],  # the runner may outlive this process
                start_new_session=self._is_temporary,
            )

    def _send(self, line: str) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(f"{line}\n".encode())

    def _take_lock(self) -> int:
        try:
            self.store.mkdir(parents=True, exist_ok=True)
            with (self.store / "lock").open("a") as file:
                # Never the number of a closed standard stream, which the runner would replace.
                lock = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
        except OSError as error:
            raise BatchmillError(f"Cannot write to {self.out}: {error.strerror}.") from None
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            time.sleep(0.05)
        os.close(lock)
        raise BatchmillError(f"Another `batchmill run` is writing to {self.out}.")
