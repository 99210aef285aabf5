"""Keeps the records that await a checkpoint from filling the worker's memory."""

import threading
from collections.abc import Iterable

from batchmill.worker.runner.holding import Holding

CHECKPOINT_BYTES = 8 << 20  # a shard with so much is checkpointed ahead of its time
MOST_UNSTORED_BYTES = 32 << 20


class Backpressure:
    def __init__(self) -> None:
        self._checkpoints: dict[Holding, threading.Event] = {}  # asked for, and not yet stored

    def must_wait(self, holdings: Iterable[Holding]) -> bool:
        """Whether to take no answers for now. It asks for the checkpoints that end the wait."""
        sizes = {it: it.unstored_bytes for it in holdings if not it.is_settled}
        is_full = sum(sizes.values()) > MOST_UNSTORED_BYTES
        self._checkpoints = {
            holding: stored
            for holding, stored in self._checkpoints.items()
            if holding in sizes and not stored.is_set()
        }
        for holding, size in sizes.items():
            if size > (0 if is_full else CHECKPOINT_BYTES) and holding not in self._checkpoints:
                self._checkpoints[holding] = holding.save()
        return is_full
