"""What a job's priority means to a worker: a larger share of it, and never the whole."""

import math
from collections.abc import Collection

from batchmill.jobs.options import Priority

WEIGHTS: dict[Priority, float] = {"low": 0.25, "normal": 1, "high": 4}
_KEEP_MODEL_LOADS = 5  # a model stays for this many times as long as it took to load


class ClaimTurns:
    """Priorities take turns at claiming shards, each about as often as its weight says."""

    def __init__(self) -> None:
        self._passed_over: dict[float, int] = {}  # claims since its last, by weight

    def order(self, weights: Collection[float]) -> list[float]:
        """The weights of the queue's jobs, with the one whose turn it is first."""
        passed = {weight: self._passed_over.get(weight, 0) for weight in weights}
        self._passed_over = passed  # a priority saves up no turns while it has no job
        return sorted(passed, key=lambda weight: (-weight * (1 + passed[weight]), -weight))

    def note_claim(self, weight: float) -> None:
        self._passed_over = {other: n + 1 for other, n in self._passed_over.items()} | {weight: 0}


class ModelTurn:
    """How long a worker that has work for its model keeps that model from a job with another."""

    def __init__(self, loaded_at: float = -math.inf, load_seconds: float = 0, waited: float = 0):
        """`waited` is the time from the claim of the model's first shard to the end of its load."""
        self._loaded_at = loaded_at
        self._seconds = _KEEP_MODEL_LOADS * load_seconds
        self._waited = waited

    def ends_at(self, own_weight: float, claimant_weight: float) -> float:
        """A turn lasts until its leased lines are done, so a higher priority makes up its wait."""
        ratio = own_weight / claimant_weight
        seconds = max(self._seconds, self._waited) if ratio > 1 else self._seconds
        return self._loaded_at + ratio * seconds
