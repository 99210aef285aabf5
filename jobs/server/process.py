"""Runs the server, and beside it a worker if one is wanted."""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from batchmill.jobs import logs
from batchmill.jobs.errors import BatchmillError

_DRAIN_SECONDS = 20  # for requests under way, within Kubernetes' default grace period
_START_SECONDS = 60  # a worker that gives up within these has met a wrong setting
_PR_SET_PDEATHSIG = 1


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, ValueError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BatchmillError(f"Cannot listen on {host} port {port}: {reason}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def run(app: FastAPI, listener: socket.socket, worker: Sequence[str] | None) -> int:
    """Serve until SIGTERM or SIGINT. Returns the exit status."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again when it has stopped
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))

    async def serve() -> int:
        keeping = asyncio.create_task(_keep_worker(worker, server)) if worker else None
        await server.serve([listener])
        return await keeping if keeping else 0

    return asyncio.run(serve())


async def _keep_worker(command: Sequence[str], server: uvicorn.Server) -> int:
    """Start the worker again whenever it dies, and stop it when the server stops."""
    environment = {name: value for name, value in os.environ.items() if name != "BATCHMILL_API_KEY"}
    first_at = time.monotonic()
    while not server.should_exit:
        worker = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches it once, from us
            preexec_fn=_stop_with_parent(),
        )
        while worker.returncode is None and not server.should_exit:
            await asyncio.sleep(0.1)
        with suppress(ProcessLookupError):
            worker.terminate()  # it checkpoints first
        status = await worker.wait()
        if server.should_exit:
            break
        if status in (1, 2) and time.monotonic() - first_at < _START_SECONDS:
            server.should_exit = True  # it has said why
            return status
        logs.warning("worker_died", "The worker has ended. Starting another.", status=status)
        await asyncio.sleep(1)
    return 0


def _stop_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
