"""The engine's time for a whole job, from the requests of its sample."""

import math
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from batchmill.worker.engine.encoder_engine import EncoderEngine
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.request import EngineRequest, Outcome
from batchmill.worker.engine.transfer import fence
from batchmill.worker.estimation.answers import Script
from batchmill.worker.estimation.sample import Scale
from batchmill.worker.estimation.simulation import STEP_WORK, Simulation, simulate, work_of

_JOB_SHARE = 0.06  # of the job's time, which its measurement may take
_MOST_SECONDS = 30
_FEWEST_STEPS, _MOST_STEPS = 6, 128
_WARM_UP_TOKENS = 96
_FIRST_ROUND = 32  # requests


class Timing(NamedTuple):
    fixed_seconds: float  # spent however few lines a worker gets
    work_seconds: float
    error: float  # the standard error of the work, as a share of it
    decoding: float  # the share of the work that is for output tokens
    outcomes: dict[int, Outcome]


class Pace(NamedTuple):
    """Rough figures, from one short request."""

    seconds_per_work: float
    least_step_seconds: float


def warm_up(engine: Engine, context_length: int) -> Pace:
    length = max(min(_WARM_UP_TOKENS, engine.scheduler.token_budget, context_length - 4), 1)
    for token in (1, 2):  # the first is slowed by first uses
        engine.add(0, EngineRequest([token] * min(length, engine.scheduler.cache.capacity), 4))
        times = [perf_counter()]
        while engine.busy:
            engine.run(engine.plan())
            times.append(perf_counter())
    engine.take_outcomes()
    steps = np.diff(times)
    return Pace(steps.max() / (length + STEP_WORK), float(np.median(steps)))


def time_simulated(
    engine: Engine,
    cache: KvCache,
    vocabulary: int,
    scripts: Sequence[Script],
    inherited: Sequence[int],
    lengths: np.ndarray,
    scale: Scale,
    pace: Pace,
) -> Timing:
    """The sample's work grows with the job's lines, but for its inherited prefixes and last steps.

    A long prefix starts rarely, so the sample has too many starts or too few: `scale.missed`
    corrects that, with the `lengths` of its prompts.
    """
    play = partial(simulate, engine, cache.sizes, vocabulary, scripts, inherited)
    simulation = play()
    if not simulation.steps:
        return Timing(0, 0, 0, 0, simulation.outcomes)
    work, decoding, once, is_draining = map(np.array, zip(*simulation.steps, strict=True))
    prompting = (work - decoding - once).clip(0)
    missed = scale.missed * work_of(np.zeros_like(lengths), lengths).sum()
    if scale.lines > 1:  # the starts of inherited prefixes are among the missed, but for the first
        missed -= max(once.sum() - work_of(np.array(0), np.array(inherited[0])), 0)
    prompt_scale = max(scale.lines + missed / max(prompting.sum(), 1), 1)
    weights = decoding * scale.lines + prompting * prompt_scale + once
    chosen = _choose_steps(work, weights, pace)
    fault_seconds = _touch(cache, simulation)
    timed = play(set(chosen.tolist())).model_seconds

    rates = np.array([timed.get(step, np.nan) for step in chosen.tolist()]) / work[chosen]
    model_seconds = float(np.nanmean(rates) * weights.sum())
    host_seconds = simulation.host_seconds * scale.lines
    seconds = max(model_seconds, host_seconds) if engine.overlaps else model_seconds + host_seconds
    # A nearly empty batch takes as many steps to drain in a large job as in a small one.
    drain = min(is_draining.sum() * pace.least_step_seconds, seconds / scale.lines)
    # Neighbours in `chosen` are alike, so their differences show the error that is left.
    error = math.sqrt(np.nanmean(np.diff(rates) ** 2) / 2 / len(rates)) / np.nanmean(rates)
    share = decoding.sum() * scale.lines / weights.sum()
    shared = seconds - drain * scale.lines
    return Timing(fault_seconds + drain, shared, error, share, simulation.outcomes)


def _choose_steps(work: np.ndarray, weights: np.ndarray, pace: Pace) -> np.ndarray:
    """From the smallest steps to the largest, so that each stands for an equal part of the job."""
    budget = min(_JOB_SHARE * weights.sum() * pace.seconds_per_work, _MOST_SECONDS)
    each = np.average(work, weights=weights) * pace.seconds_per_work
    count = int(np.clip(budget / each, _FEWEST_STEPS, _MOST_STEPS))
    order = work.argsort(kind="stable")
    reached = weights[order].cumsum()
    chosen: np.ndarray = order[reached.searchsorted((np.arange(count) + 0.5) / count * reached[-1])]
    return chosen


@torch.inference_mode()
def _touch(cache: KvCache, simulation: Simulation) -> float:
    """Write to the part of the cache that the job uses. Untouched pages read too fast."""
    started_at = perf_counter()
    for state, tensor in cache.tensors.items():
        tensor[: simulation.units[state.kind]].zero_()
        fence(tensor.device)()
    return perf_counter() - started_at


def time_pooled(
    engine: Engine | EncoderEngine, requests: Sequence[EngineRequest], scale: float
) -> Timing:
    """Embeddings and scores take one pass each, so some of them simply run, in growing rounds."""
    order = np.random.default_rng(0).permutation(len(requests)).tolist()
    total = scale * sum(len(request.prompt) for request in requests)
    outcomes: dict[int, Outcome] = {}

    def run(keys: list[int]) -> float:
        started_at = perf_counter()
        for key in keys:
            engine.add(key, requests[key])
        while engine.busy:
            engine.run(engine.plan())  # type: ignore[arg-type]
        outcomes.update(engine.take_outcomes())
        return perf_counter() - started_at

    if len(order) > _FIRST_ROUND:
        run([order.pop(), order.pop()])  # first uses are slow, and a shared prefix is not cached
    tokens: list[int] = []
    seconds, size = 0.0, _FIRST_ROUND
    while order and (
        not tokens or seconds < min(_JOB_SHARE * total * seconds / sum(tokens), _MOST_SECONDS)
    ):
        keys, order = order[:size], order[size:]
        seconds += run(keys)
        tokens += [len(requests[key].prompt) for key in keys]
        size = len(tokens)
    # Longer texts cost more for each token, by up to their length over the mean.
    error = np.std(tokens) / np.mean(tokens) / math.sqrt(len(tokens)) / 2
    return Timing(0, total * seconds / sum(tokens), float(error), 0, outcomes)
