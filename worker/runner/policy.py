"""The runner's failure policy: when lines wait, when they fail, and when a model is halted.

These functions only decide, and their callers act. `claimed` is a lease as it was when this worker
claimed it. `has_results` says whether the model has answered any line of the job, on any worker;
it is a function because the answer costs reads of the store.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

from batchmill.jobs.records import Line, Problem
from batchmill.jobs.state.lease import ShardState
from batchmill.worker.errors import ModelError, ModelNotFound

MAX_PAUSE_LEASES = 4
MAX_ATTEMPTS = 3
MAX_LOAD_ATTEMPTS = 12  # `batchmill run` must restart a killed runner more often than this
GROUP_LINES = 16
MAX_STRIKES = 2
PROBE_LINES = 8

POISON_LINE = Problem(
    "engine_crashed",
    f"{MAX_STRIKES} workers in a row died while they ran this request alone. "
    "Shorten it, or retry it on a larger machine.",
)
POISON_MODEL = Problem(
    "batch_aborted",
    f"{MAX_LOAD_ATTEMPTS} workers in a row died before this model answered anything. "
    "Check their memory limits, and retry.",
)


class Wait(NamedTuple):
    """The shard is handed back, to be tried again. A `Problem` in its place halts the model."""

    reason: str


def hand_back_pause(hand_backs: int, lease_seconds: float) -> float:
    """The pause starts at a quarter of a lease period, and doubles with each hand-back."""
    return lease_seconds * min(2.0 ** min(hand_backs, 10) / 4, MAX_PAUSE_LEASES)


# Models that do not load.


def judge_load_error(
    error: ModelError, worker: str, holders: Collection[str], has_results: Callable[[], bool]
) -> Wait | Problem:
    """The fault is this worker's if other workers are running the model well."""
    if any(holder != worker for holder in holders) and has_results():
        return Wait(f"The worker {worker}: {error}")
    return Problem(error.code, str(error), "model")


def judge_forbidden_model(
    name: str, can_wait: bool, is_first_refusal: bool, has_results: Callable[[], bool]
) -> Wait | Problem:
    """No living worker may load the model, but one that may could be starting, or come back."""
    message = (
        f"The model {name!r} is not among those that this queue's workers may load "
        "(BATCHMILL_MODELS)."
    )
    if can_wait and (is_first_refusal or has_results()):
        return Wait(message)
    return Problem(ModelNotFound.code, message, "model")


def is_poison_model(claimed: ShardState, has_results: Callable[[], bool]) -> bool:
    """Whether loading the model kills workers."""
    return claimed.attempts > MAX_LOAD_ATTEMPTS and not has_results()


# Poison lines, which kill whole workers. A shard whose workers keep dying before any checkpoint
# runs in isolation: by itself, in small groups that the lease names as suspects before they start.
# The next holder runs the suspects one by one, so that only the poison line fails.


def needs_isolation(claimed: ShardState) -> bool:
    return claimed.narrowing or claimed.attempts > MAX_ATTEMPTS


def suspects_first(claimed: ShardState, lines: Sequence[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: line.number not in claimed.suspects)


def strikes(claimed: ShardState, line: Line) -> int:
    """How many workers in a row have died while they ran this line alone."""
    return claimed.strikes + 1 if claimed.suspects == [line.number] else 0


def is_poison_line(claimed: ShardState, line: Line) -> bool:
    return strikes(claimed, line) >= MAX_STRIKES


def next_group(claimed: ShardState, pending: Sequence[Line]) -> list[Line]:
    """The lines to run next. `pending` must have its suspects first."""
    return list(islice(pending, 1 if pending[0].number in claimed.suspects else GROUP_LINES))


# Models that fail every line. `faults` are the engine's faults with a model that has no success
# yet. Neighbouring lines are alike and may share a fault, so a run of faults only half opens the
# model's circuit breaker: it then gets a few probes from across the pending lines, and no more.


def is_half_open(faults: Sequence[Problem]) -> bool:
    return len(faults) >= PROBE_LINES


def probe_positions(pending_lines: int) -> range:
    """Which of the pending lines serve as probes. The last goes first, as the least alike."""
    return range(pending_lines)[:: -max(pending_lines // PROBE_LINES, 1)][:PROBE_LINES]


def diagnose(faults: Sequence[Problem]) -> Problem | None:
    """Why to halt the model, once its probes have failed too. Results elsewhere overrule this."""
    if len(faults) < 2 * PROBE_LINES:
        return None
    code = Counter(fault.code for fault in faults).most_common(1)[0][0]
    message = next(fault.message for fault in faults if fault.code == code)
    return Problem(
        "batch_aborted",
        f"The model was stopped after {len(faults)} failures and no success, so this line was not "
        f"run. They failed with {code}: {message}",
    )
