"""Plays requests through the real scheduler with no model behind it, and times chosen steps on it.

A step takes as long whatever the cache holds, so it can run without the steps before it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchmill.kernels.ops.sampler import LogprobsTensors, SamplingKernel
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.executor import Executor, ForwardOutput, LaunchedStep
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.kv_cache.sizes import CacheSizes
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.request import Outcome
from batchmill.worker.engine.sampling.sampler import SampledSlab, Sampler
from batchmill.worker.engine.sampling.table import SamplingBatch, SamplingTable
from batchmill.worker.estimation.answers import Script
from batchmill.worker.layers.block import StateKind

# A step's work, in tokens. It only sorts and weighs the steps: their times are measured.
STEP_WORK = 16
_CONTEXT_FOR_A_TOKEN = 2048  # attention to so many tokens costs about what the matmuls do
_DECODING_ATTENTION = 3  # a lone row shares its reads of the cache with no other
_CPU = torch.device("cpu")


class Step(NamedTuple):
    work: float
    decoding: float  # the part of the work that is for output tokens
    inherited: float  # the part that is for prefixes which the whole job would have cached
    is_draining: bool  # no request waits for a place


@dataclass
class Simulation:
    steps: list[Step] = field(default_factory=list)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    host_seconds: float = 0  # of the engine's Python
    model_seconds: dict[int, float] = field(default_factory=dict)  # of the timed steps
    units: dict[StateKind, int] = field(default_factory=dict)  # the blocks and slots in use


def simulate(
    real: Engine,
    sizes: CacheSizes,
    vocabulary: int,
    scripts: Sequence[Script],
    inherited: Sequence[int],
    timed: Collection[int] = (),
) -> Simulation:
    """`inherited` is each prompt's cached length in the whole job. Each call has the same steps.

    With `timed` steps, it ends after the last of them.
    """
    simulation = Simulation()
    executor = _ScriptedExecutor(real.executor, vocabulary, scripts, simulation)
    engine = real.with_executor(executor, CacheManager(sizes))
    backlog, added, lengths = 2 * engine.scheduler.max_sequences, 0, np.array(inherited)
    started_at = perf_counter()
    while len(simulation.outcomes) < len(scripts):
        while added < min(len(scripts), len(simulation.outcomes) + backlog):
            engine.add(added, scripts[added].request)
            added += 1
        if chunks := engine.plan():
            waiting = len(scripts) - len(simulation.outcomes) - len(engine.scheduler.running)
            executor.is_timed = len(simulation.steps) in timed
            simulation.steps.append(_describe(chunks, lengths, not waiting))
            engine.run(chunks)
        simulation.outcomes.update(engine.take_outcomes())
        if timed and len(simulation.model_seconds) == len(timed):
            break
    simulation.host_seconds = perf_counter() - started_at
    return simulation


def work_of(starts: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.float64]:
    """Of computing the tokens between two positions."""
    tokens = ends - starts
    attention = (starts + ends) / 2 / _CONTEXT_FOR_A_TOKEN
    return np.where(tokens == 1, 1 + attention * _DECODING_ATTENTION, tokens * (1 + attention))


def _describe(chunks: Chunks, inherited: NDArray[np.int64], is_draining: bool) -> Step:
    work, prompts = work_of(chunks.starts, chunks.ends), chunks[chunks.is_in_prompt]
    cached = inherited[[sequence.key for sequence in prompts.sequences]]
    spared = work_of(prompts.starts, np.clip(cached, prompts.starts, prompts.ends)).sum()
    total, decoding = work.sum(), work[~chunks.is_in_prompt].sum()
    factor = 1 + STEP_WORK / total
    return Step(total * factor, decoding * factor, spared * factor, is_draining)


class _ScriptedExecutor(Executor):
    """Does an executor's Python on made-up tensors, and gives each sequence its next token."""

    def __init__(
        self, real: Executor, vocabulary: int, scripts: Sequence[Script], simulation: Simulation
    ) -> None:
        self._scripted = _ScriptedSampler(vocabulary)
        super().__init__(self._no_model, self._scripted, _CPU)
        self.is_timed = False
        self._real = real
        self._tokens = [script.tokens for script in scripts]
        self._simulation = simulation
        self._forward_seconds = 0.0

    def forward(self, chunks: Chunks, unread: LaunchedStep | None) -> ForwardOutput:
        started_at = perf_counter()
        forwarded = super().forward(chunks, unread)
        self._forward_seconds = perf_counter() - started_at
        return forwarded

    def sample(
        self, forwarded: ForwardOutput, chunks: Chunks, settings: SamplingTable
    ) -> LaunchedStep:
        started_at = perf_counter()
        step = super().sample(forwarded, chunks, settings)
        if self.is_timed:
            python_seconds, started_at = perf_counter() - started_at, perf_counter()
            self._real.sample(self._real.forward(chunks, None), chunks, settings).read()
            seconds = perf_counter() - started_at - python_seconds - self._forward_seconds
            self._simulation.model_seconds[len(self._simulation.steps) - 1] = max(seconds, 0)
        table, indices = chunks.table, step.sampling.indices
        places = (table.length[indices] - table.prompt_length[indices]).tolist()
        pairs = zip(step.sampling.sequences, places, strict=True)
        for slab in step.sampled:  # there is one at most
            slab.tokens.numpy()[:] = [self._token(sequence.key, at) for sequence, at in pairs]
        return step

    def _token(self, key: int, place: int) -> int:
        tokens = self._tokens[key]
        return tokens[min(place, len(tokens) - 1)]

    def _no_model(self, tokens: Tensor, batch: HostBatch) -> Tensor:
        units = self._simulation.units
        for kind, table in (
            (StateKind.FULL, batch.block_tables),
            (StateKind.WINDOW, batch.window_tables),
            (StateKind.RECURRENT, batch.state_slots),
        ):
            units[kind] = max(units.get(kind, 0), int(table.max()) + 1)
        return torch.empty(len(batch.output_rows), 1)


class _ScriptedSampler(Sampler):
    def __init__(self, vocabulary: int) -> None:
        def logits(hidden: Tensor) -> Tensor:
            return torch.zeros(1, 1).expand(len(hidden), vocabulary)

        super().__init__(logits, cast(SamplingKernel, _NoKernel()), 1, _CPU, tokens=1)

    def sample(self, hidden: Tensor, batch: SamplingBatch) -> list[SampledSlab]:
        """Masks and penalties are left to the timed steps."""
        return super().sample(hidden, batch._replace(first_drawn=len(hidden), edited=[]))


class _NoKernel:
    def best(self, logits: Tensor) -> Tensor:
        return torch.zeros(len(logits), dtype=torch.int32)

    def score(self, logits: Tensor, targets: Tensor, top: int) -> LogprobsTensors:
        """Random values, as round ones would take less time to write."""
        ids = torch.randint(logits.shape[1] // 2, (len(logits), top), dtype=torch.int32)
        return LogprobsTensors(-torch.rand(len(logits)), ids, -torch.rand(len(logits), top))
