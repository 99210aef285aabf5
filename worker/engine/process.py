"""What an engine's process does with the messages that it gets."""

import ctypes
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Empty
from typing import Any, Protocol, TypeVar

import torch

from batchmill.kernels.interface import UnusableDevice
from batchmill.kernels.select import make_backend
from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.distributed.followers import mirror
from batchmill.worker.engine.distributed.group import join_rendezvous
from batchmill.worker.engine.ipc.link import Link
from batchmill.worker.engine.ipc.messages import Add, Cancel, Follow, Load, Loaded, StepReport
from batchmill.worker.engine.rank_startup import BackendFactory, LoadedRank, group_for
from batchmill.worker.engine.request import EngineRequest, Outcome
from batchmill.worker.engine.startup import start_encoder, start_engine
from batchmill.worker.errors import ModelError, ModelUnavailable, UnusableMachine
from batchmill.worker.models.config import read_config
from batchmill.worker.models.encoders import Encoder

_BURST_SECONDS = 0.25
_BURST_GAP_SECONDS = 0.05
_GC_THRESHOLD = 20_000  # at Python's 700, prompts and the prefix tree are walked again and again
_HEARTBEAT_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


Step = TypeVar("Step")


class Served(Protocol[Step]):
    """A decoder's engine, or an encoder's."""

    @property
    def busy(self) -> bool: ...
    @property
    def awaits_bursts(self) -> bool: ...
    def add(self, key: int, request: EngineRequest) -> None: ...
    def cancel(self, key: int) -> None: ...
    def computed(self) -> dict[int, tuple[int, int]]: ...
    def plan(self) -> Step: ...
    def prompts_in(self, step: Step, /) -> list[int]: ...
    def run(self, step: Step, /) -> None: ...
    def take_outcomes(self) -> list[tuple[int, Outcome]]: ...


def main(backend_factory: BackendFactory = make_backend) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to the group, they are for the runner
        signal.signal(stop, signal.SIG_IGN)
    with suppress(OSError):  # short of memory, Linux should kill this process, not its supervisor
        Path("/proc/self/oom_score_adj").write_text("1000")
    link = Link(int(sys.argv[1]))
    logging.getLogger("batchmill").addHandler(QueueHandler(link))  # type: ignore[arg-type]
    logging.getLogger("batchmill").setLevel(logging.INFO)

    match link.inbox.get():
        case Load() as load:
            run_first_rank(load, link, backend_factory)
        case Follow() as message:
            run_follower(message, link, backend_factory)


def run_first_rank(load: Load, link: Link, backend_factory: BackendFactory) -> None:
    own_command = [sys.executable, *sys.orig_argv[1:-1]]
    engine: Served[Any]
    with _reporting_refusals(link):
        if isinstance(read_config(load.folder).network, Encoder):
            engine, environment = start_encoder(load, backend_factory)
        else:
            engine, environment = start_engine(
                **load._asdict(), backend_factory=backend_factory, follower_command=own_command
            )
    gc.freeze()  # a collection need not walk through torch and the model again
    gc.set_threshold(_GC_THRESHOLD)
    link.send(environment)
    serve(engine, link)


def run_follower(message: Follow, link: Link, backend_factory: BackendFactory) -> None:
    with suppress(AttributeError):  # on Linux, even a rank that is stuck ends with the first
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    with _reporting_refusals(link):
        group = group_for(message.load.machine, message.rank)
        loaded = LoadedRank(message.load, group, backend_factory)
        link.send(Loaded(loaded.backend.fallbacks, loaded.warnings))
        group.join(join_rendezvous(message.port))
        try:
            runner = loaded.make_model_runner()
        except ModelUnavailable:  # the first rank has found the same, and says so
            signal.pause()
    gc.freeze()
    with torch.inference_mode():
        while True:
            mirror(runner, link.inbox.get())


def serve(engine: Served[Any], link: Link) -> None:
    unstarted: set[int] = set()
    reported_at = 0.0
    while True:
        while not link.inbox.empty():
            _apply(link.inbox.get(), engine, unstarted)
        step = engine.plan()
        ended = engine.take_outcomes()
        starting = [key for key in engine.prompts_in(step) if key in unstarted]
        unstarted.difference_update(starting, (key for key, _ in ended))
        if time.monotonic() - reported_at > _HEARTBEAT_SECONDS:
            link.send(StepReport(ended, starting, engine.computed()))
            reported_at = time.monotonic()
        elif ended or starting:
            link.send(StepReport(ended, starting))
        if engine.busy:
            engine.run(step)
        else:
            _apply(link.inbox.get(), engine, unstarted)
            if engine.awaits_bursts:
                _await_burst(engine, link, unstarted)


def _await_burst(engine: Served[Any], link: Link, unstarted: set[int]) -> None:
    deadline = time.monotonic() + _BURST_SECONDS
    with suppress(Empty):
        while time.monotonic() < deadline:
            _apply(link.inbox.get(timeout=_BURST_GAP_SECONDS), engine, unstarted)


def _apply(message: Add | Cancel, engine: Served[Any], unstarted: set[int]) -> None:
    match message:
        case Add(key, request):
            unstarted.add(key)
            engine.add(key, request)
        case Cancel(key):
            unstarted.discard(key)
            engine.cancel(key)


@contextmanager
def _reporting_refusals(link: Link) -> Iterator[None]:
    """If the model does not load for a reason that a user can act on, say it and end."""
    try:
        yield
        return
    except (ModelError, ModelUnavailable) as error:
        link.send(error)
    except UnusableDevice as error:
        link.send(UnusableMachine(str(error)))
    except Exception as error:
        if is_out_of_memory(error):
            link.send(ModelUnavailable("The model does not fit in this worker's memory."))
        elif isinstance(error, OSError):
            link.send(ModelUnavailable(f"The engine cannot use a file: {error}."))
        else:
            raise
    os._exit(0)
