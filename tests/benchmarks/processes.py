"""Running a command, and measuring what it took."""

import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

TIME_LIMIT_SECONDS = 1800
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


class BenchmarkError(Exception):
    """A measurement could not be made, or cannot be trusted. The message says why."""


class Finished(NamedTuple):
    stdout: str
    seconds: float
    peak_bytes: int  # 0 unless memory was watched
    foreign_cores: float  # what the rest of the machine used meanwhile, on average


def say(message):
    print(message, file=sys.stderr, flush=True)


@contextmanager
def background(command, variables=None, **streams):
    """A process that ends with the block, along with all that it started."""
    environment = {**os.environ, **_NO_TELEMETRY, **(variables or {})}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile its imports
    try:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, process_group=0, **streams
        )
    except OSError as error:
        raise BenchmarkError(f"cannot start {command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def execute(*command, variables=None, watch_memory=False):
    """Run a command that must succeed. Watching its memory costs it a little time."""
    command = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        peak_bytes, foreign_before, start = 0, _foreign_cpu_seconds(), time.perf_counter()
        with background(command, variables, stdout=stdout, stderr=stderr) as process:
            while not _ends_within(process, 0.1 if watch_memory else 5):
                if time.perf_counter() - start > TIME_LIMIT_SECONDS:
                    raise BenchmarkError(f"{' '.join(command)} ran past {TIME_LIMIT_SECONDS} s")
                if watch_memory:
                    peak_bytes = max(peak_bytes, _summed_peaks(process.pid))
            seconds = time.perf_counter() - start
        foreign_cores = (_foreign_cpu_seconds() - foreign_before) / seconds
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            say(stderr.read()[-3000:])
            raise BenchmarkError(f"{' '.join(command)} ended with status {process.returncode}")
        return Finished(stdout.read(), seconds, peak_bytes, round(max(foreign_cores, 0), 2))


def _ends_within(process, seconds):
    """Unlike `Popen.wait` with a timeout, which polls, this returns the moment that it ends."""
    handle = os.pidfd_open(process.pid)
    try:
        return bool(select.select([handle], [], [], seconds)[0])
    finally:
        os.close(handle)


def _summed_peaks(pid):
    """The high-water marks of a process tree: no peak between two samples escapes their sum."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += int(status.split("VmHWM:")[1].split()[0]) * 1024
    return total


def _foreign_cpu_seconds():
    machine, children = psutil.cpu_times(), resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = machine.user + machine.nice + machine.system + machine.steal
    return busy - children.ru_utime - children.ru_stime


def peak_and_cpu(process):
    """Wait for it. Returns the most MB that it and its children held, and their CPU seconds.

    The peaks so far of all that live at one time are added up. The kernel's own figure catches
    what the last sample missed, but it starts at this process's peak, and counts only above that.
    """
    root, peak = psutil.Process(process.pid), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error, OSError, IndexError):
            living = [root, *root.children(recursive=True)]
            facts = [Path(f"/proc/{member.pid}/status").read_text() for member in living]
            peak = max(peak, sum(int(text.split("VmHWM:")[1].split()[0]) for text in facts))
        time.sleep(0.1)
    _, status, usage = ended
    assert status == 0, "the command failed"
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        peak = max(peak, usage.ru_maxrss)
    return peak * 1024 / 1e6, usage.ru_utime + usage.ru_stime
