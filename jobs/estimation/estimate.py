"""What was measured of each model, and the time and cost that follow from it."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

_MACHINE_NOISE = 0.15  # between two runs of one job; a sample cannot show it


class Measurement(BaseModel):
    """One model's part of a job, scaled from a sample to all its lines, on one worker."""

    model: str
    lines: int
    problem: str | None = None  # why it does not load
    device: str | None = None
    sampled_lines: int = 0
    copied_lines: int = 0  # duplicates and reused answers
    failed_lines: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    import_seconds: float = 0
    load_seconds: float = 0
    fixed_seconds: float = 0  # what each worker spends, however few lines it gets
    work_seconds: float = 0  # what the workers share
    assembly_seconds: float = 0
    error: float = 0  # two standard errors of the work, as a share of it
    shorter: float = 0  # the share of the work that falls away if unfinished answers end at once
    longer: float = 0  # and the share that is added if they reach their limit
    warnings: list[str] = []


class Estimate(BaseModel):
    """What `estimate --json` prints."""

    seconds: float
    seconds_low: float
    seconds_high: float
    cost: float | None
    cost_low: float | None
    cost_high: float | None
    workers: int
    lines: int
    sampled_lines: int
    copied_lines: int
    failed_lines: int
    prompt_tokens: int
    completion_tokens: int
    load_seconds: float
    device: str | None
    warnings: list[str]


def combine(
    models: Sequence[tuple[Measurement, int]],
    refused_lines: int,
    intake_seconds: float,
    workers: int,
    price_per_hour: float | None,
) -> Estimate:
    """Each model comes with its number of shards. `refused_lines` failed at intake."""
    parts = [part for part, _ in models]
    shards = sum(count for part, count in models if not part.problem)
    busy = max(min(workers, shards), 1)
    share = math.ceil(shards / busy) / shards if shards else 0  # the busiest worker's

    load = fixed = 0.0
    for part, count in models:
        loaders = min(busy, count) / busy
        load += (part.import_seconds + part.load_seconds) * loaders
        fixed += part.fixed_seconds * loaders
    # A worker starts while the input is read.
    start = max(intake_seconds - max((part.import_seconds for part in parts), default=0), 0)
    work = share * sum(part.work_seconds for part in parts)
    seconds = start + load + fixed + work + sum(part.assembly_seconds for part in parts)

    error = math.hypot(*(share * part.work_seconds * part.error for part in parts))
    margin = 1 + math.hypot(_MACHINE_NOISE, error / seconds)
    shorter = share * sum(part.work_seconds * part.shorter for part in parts)
    longer = share * sum(part.work_seconds * part.longer for part in parts)
    low, high = (seconds - shorter) / margin, (seconds + longer) * margin

    def cost(time: float) -> float | None:
        return None if price_per_hour is None else time / 3600 * workers * price_per_hour

    warnings = [f"{part.model}: {text}" for part in parts for text in part.warnings]
    warnings += [f"{part.model}: {part.problem}" for part in parts if part.problem]
    if 0 < shards < workers:
        warnings.append(
            f"Only {shards:,} of the {workers:,} workers would get a shard. Lower --shard-size."
        )
    seconds, low, high = (round(time, 2) for time in (seconds, low, high))
    return Estimate(
        seconds=seconds,
        seconds_low=low,
        seconds_high=high,
        cost=cost(seconds),
        cost_low=cost(low),
        cost_high=cost(high),
        workers=workers,
        lines=refused_lines + sum(part.lines for part in parts),
        sampled_lines=sum(part.sampled_lines for part in parts),
        copied_lines=sum(part.copied_lines for part in parts),
        failed_lines=refused_lines + sum(part.failed_lines for part in parts),
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        completion_tokens=sum(part.completion_tokens for part in parts),
        load_seconds=round(load, 2),
        device=next((part.device for part in parts if part.device), None),
        warnings=warnings,
    )
