"""Keeps the records that await a checkpoint from filling the worker's memory."""

import threading
from collections.abc import Iterable

from batchmill.worker.runner.leased_shard import LeasedShard

CHECKPOINT_BYTES = 8 << 20  # a shard with so much is checkpointed ahead of its time
MOST_UNSTORED_BYTES = 32 << 20


class Backpressure:
    def __init__(self) -> None:
        self._checkpoints: dict[LeasedShard, threading.Event] = {}  # asked for, and not yet stored

    def must_wait(self, shards: Iterable[LeasedShard]) -> bool:
        """Whether to take no answers for now. It asks for the checkpoints that end the wait."""
        sizes = {leased: leased.unstored_bytes for leased in shards if not leased.has_ended}
        is_full = sum(sizes.values()) > MOST_UNSTORED_BYTES
        self._checkpoints = {
            leased: stored
            for leased, stored in self._checkpoints.items()
            if leased in sizes and not stored.is_set()
        }
        for leased, size in sizes.items():
            if size > (0 if is_full else CHECKPOINT_BYTES) and leased not in self._checkpoints:
                self._checkpoints[leased] = leased.checkpoint()
        return is_full
