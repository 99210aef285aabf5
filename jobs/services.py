"""A process's connections to the store and to Redis."""

from functools import cached_property
from typing import TYPE_CHECKING

from batchmill.jobs.errors import UsageError
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.heartbeat import LivingWorkers
from batchmill.jobs.store import open_store
from batchmill.jobs.store.versioned import check_store

if TYPE_CHECKING:
    from batchmill.jobs.broker.queues import Queues


class Services:
    _has_fleet = True  # False where this process runs the jobs itself, and so needs no worker

    def __init__(self, settings: Settings) -> None:
        if settings.store is None:
            raise UsageError("Name the store with BATCHMILL_STORE: a folder or s3://bucket/prefix.")
        self.settings = settings
        self.store = open_store(settings.store)
        self._is_store_checked = False

    @cached_property
    def queues(self) -> "Queues | None":
        """None without Redis, in which case workers find their work by polling the store."""
        if self.settings.redis is None:
            return None
        from batchmill.jobs.broker.queues import Queues  # redis-py is slow to import

        return Queues(self.settings.redis)

    def living_workers(self) -> LivingWorkers | None:
        """The fleet as it is now, for the reasons why jobs wait. Many jobs may share one."""
        return LivingWorkers(self.store) if self._has_fleet else None

    def check(self) -> None:
        """Raise unless Redis answers and the store is fit for use."""
        self.store.both(self._check_redis, self._check_store)

    def _check_redis(self) -> None:
        if self.queues:
            self.queues.check()

    def _check_store(self) -> None:
        if not self._is_store_checked:
            check_store(self.store)
            self._is_store_checked = True
