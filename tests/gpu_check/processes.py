"""Runs parts as processes, so that one that fails, crashes or hangs costs only itself."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress

_running = set()


def execute(arguments, deadline, environment):
    began = time.time()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        _running.add(process)
        try:
            status = "failed" if process.wait(max(deadline - began, 0)) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            _end(process)
        code = process.wait()
        log.seek(0)
        output = log.read()[-8000 if code else -500 :]
    return {"status": status, "exit_status": code, "seconds": time.time() - began, "output": output}


def _end(process):
    """With its engines, which would keep the GPU busy."""
    _running.discard(process)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def interrupt(number, frame):
    """A signal handler. The parts have process groups of their own, which Ctrl-C does not reach."""
    for process in list(_running):
        _end(process)
    sys.exit(128 + number)


def only_device(device):
    """The variables under which the first device that a process finds is this one."""
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    index = device.partition(":")[2]
    if not index.isdecimal():
        return {}
    first = int(index)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(first + 2))))
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[first:])}


def run_within(jobs, cores, memory):
    """Start each (size, work) as soon as a core and that much memory are free, or all are."""
    waiting, running = list(jobs), {}
    with ThreadPoolExecutor(cores) as pool:
        while waiting or running:
            for size, work in list(waiting):
                if not running or (len(running) < cores and sum(running.values()) + size <= memory):
                    running[pool.submit(work)] = size
                    waiting.remove((size, work))
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                del running[ended]
                ended.result()
