"""Faults, put in through the kernel interface. Run as a script, it is an engine process with one:

sabotage.py FAULT SOCKET_FD
"""

import ctypes
import os
import resource
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from batchmill.kernels.select import make_backend

FATAL_POSITION = (
    300  # beyond the start-up check's, so only a request of this length meets the fault
)


class Overridden:
    """A back end with other factories for some kernels, named by the first word of their labels.
    Each is given the sound back end and the spec."""

    def __init__(self, backend, factories):
        self._backend, self._factories = backend, factories

    def make(self, spec):
        factory = self._factories.get(spec.label().split()[0])
        return factory(self._backend, spec) if factory else self._backend.make(spec)

    def __getattr__(self, name):
        return getattr(self._backend, name)


def overriding(**factories):
    """A `backend_factory`."""
    return lambda *options: Overridden(make_backend(*options), factories)


class _Tapped:
    def __init__(self, kernel, tap):
        self.new_cache, self._kernel, self._tap = kernel.new_cache, kernel, tap

    def __call__(self, qkv, batch, cache):
        self._tap(qkv, batch)
        return self._kernel(qkv, batch, cache)


def before_attention(tap):
    """A `backend_factory` whose attention first calls `tap(qkv, batch)`."""
    return overriding(attention=lambda backend, spec: _Tapped(backend.make(spec), tap))


class _Linear:
    def __init__(self, compute):
        self._compute = compute

    def __call__(self, x):
        return self._compute(x)

    def add_to(self, residual, x, scale=1.0):
        residual += self._compute(x) * scale


def masked_zero_points(backend, projection):
    """The branch for one or two rows keeps only four bits of an 8-bit zero point."""
    sound, weight = backend.make(projection), projection.weight
    if weight.bits != 8:
        return sound
    masked = backend.make(replace(projection, weight=replace(weight, zeros=weight.zeros & 15)))
    return _Linear(lambda x: masked(x) if len(x) <= 2 else sound(x))


def half_the_columns(backend, projection):
    """Finite nonsense: every other output is zero."""
    sound = backend.make(projection)
    return _Linear(lambda x: sound(x).index_fill(1, torch.arange(0, sound(x).shape[1], 2), 0))


def _segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


FATAL_FAULTS = {
    "segfault": _segfault,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(3600),
    "shortage": lambda: torch.empty(1 << 60, dtype=torch.uint8),
}


def engine_command(fault):
    return [sys.executable, "-P", str(Path(__file__)), fault]


def _uneven_shortage():
    """Rank 1 runs short in the second layer of a large step, and rank 0 in the first of a
    smaller one."""
    batches = [None]

    def tap(qkv, batch):
        is_later_layer, batches[0] = batch is batches[0], batch
        if not torch.distributed.is_initialized():  # the start-up check
            return
        if torch.distributed.get_rank() == 0:
            is_short = 20 < len(qkv) <= 40
        else:
            is_short = (is_later_layer and len(qkv) > 40) or FATAL_POSITION in batch.positions
        if is_short:
            FATAL_FAULTS["shortage"]()

    return before_attention(tap)


def _backend_factory(fault):
    if fault == "uneven_shortage":
        return _uneven_shortage()
    if fault == "masked_zero_points":
        return overriding(linear=masked_zero_points)

    def tap(qkv, batch):
        if FATAL_POSITION in batch.positions:
            FATAL_FAULTS[fault]()

    return before_attention(tap)


if __name__ == "__main__":
    from batchmill.worker.engine import process

    process.main(_backend_factory(sys.argv.pop(1)))
