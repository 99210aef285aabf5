"""The command that says how long a job would take, and what it would cost."""

import math
import signal
import sys
from typing import TYPE_CHECKING, Annotated

from batchmill.jobs.cli import flags
from batchmill.jobs.cli.flags import option
from batchmill.jobs.cli.report import plain
from batchmill.jobs.errors import UsageError

if TYPE_CHECKING:
    from batchmill.jobs.estimation.estimate import Estimate


@flags.with_machine
@flags.with_job_options()
def estimate(
    input: flags.Input,
    workers: Annotated[int, option("N", "Machines like this one.", min=1)] = 1,
    price_per_hour: Annotated[float | None, option("X", "Of one machine.", min=0)] = None,
    as_json: flags.AsJson = False,
    *,
    options: flags.LazyJobOptions,
    machine: flags.MachineOptions,
) -> None:
    """Run a sample on this machine, and give the job's time and cost, with a range."""
    from batchmill.jobs.estimation import measuring
    from batchmill.jobs.submit.sources import input_files

    if not math.isfinite(price_per_hour or 0):
        raise UsageError(f"--price-per-hour must be a number, not {price_per_hour}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it deletes its store
    found = measuring.estimate(
        input_files(input), options(), machine, workers, price_per_hour, _say_model
    )
    print(found.model_dump_json(indent=2, ensure_ascii=True) if as_json else _in_words(found))


def _say_model(name: str) -> None:
    print(plain(f"Measuring {name}."), file=sys.stderr)


def _in_words(found: "Estimate") -> str:
    time, low, high = map(_duration, (found.seconds, found.seconds_low, found.seconds_high))
    workers = "1 worker" if found.workers == 1 else f"{found.workers:,} workers"
    rows = {"time": f"{time} ({low} to {high}) on {workers} like this one ({found.device})"}
    if found.cost is not None:
        cost, low, high = (_money(it or 0) for it in (found.cost, found.cost_low, found.cost_high))
        rows["cost"] = f"{cost} ({low} to {high})"
    counts = {
        "in the sample": found.sampled_lines,
        "would get a copy of an answer": found.copied_lines,
        "would fail": found.failed_lines,
    }
    details = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    rows["lines"] = f"{found.lines:,}: {details}"
    rows["tokens"] = f"about {found.prompt_tokens:,} in and {found.completion_tokens:,} out"
    lines = [f"{name:8}{text}" for name, text in rows.items()]
    return "\n".join(map(plain, [*lines, *(f"Warning: {text}" for text in found.warnings)]))


def _duration(seconds: float) -> str:
    """In few digits, as an estimate has no more."""
    for unit, size, limit in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 72)):
        if seconds < size * limit:
            return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds / 86_400:,.1f} days"


def _money(amount: float) -> str:
    decimals = max(2, 1 - math.floor(math.log10(amount))) if amount else 2
    return f"{amount:,.{decimals}f}"
