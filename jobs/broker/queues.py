"""The Redis queues. A message carries no work: it wakes one worker, which looks in the store.

A queue's list has one message for each free shard, and a second list names its busy workers. An
autoscaler wants the sum of their lengths.
"""

import json
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError
from redis.retry import Retry

from batchmill.jobs.errors import QueueUnavailable, UsageError

WAKE_TASK = "batchmill.wake"
MAX_WAKE_UPS = 1000  # in one queue
_TIMEOUT_SECONDS = 3
_KNOWN_QUEUES = "batchmill:queues"
_PROBE_KEYS = "batchmill:probe:from", "batchmill:probe:to"  # never made; in two slots of a cluster
_CLUSTER = "Redis Cluster is not supported; use a server with cluster mode off, or no Redis"
_SENTINEL = "Sentinel is not supported; name the primary, or an address that follows it"


def queue_key(queue: str) -> str:
    return f"batchmill:queue:{queue}"


def busy_key(queue: str) -> str:
    return f"batchmill:busy:{queue}"


def _end_channel(token: str) -> str:
    return f"batchmill:ended:{token}"


class Queues:
    def __init__(self, url: str) -> None:
        if url.startswith(("sentinel://", "redis+sentinel://")):
            raise UsageError(f"BATCHMILL_REDIS: {_SENTINEL}.")
        try:
            self._redis = redis.Redis.from_url(
                url,
                socket_connect_timeout=2,
                socket_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),
            )
            parts = urlsplit(url)
            self._place = parts.netloc.rpartition("@")[2] or parts.path  # without the password
        except ValueError:
            raise UsageError("BATCHMILL_REDIS must be a URL such as redis://host:6379/0.") from None
        pool = self._redis.connection_pool
        try:
            pool.connection_class(**pool.connection_kwargs)  # reads the options, without connecting
        except (TypeError, ValueError, redis.RedisError) as error:
            raise UsageError(f"BATCHMILL_REDIS has a wrong option: {error}.") from None

    @contextmanager
    def connection(self) -> Iterator[Any]:
        """The redis-py client, with its errors turned into QueueUnavailable."""
        try:
            yield self._redis
        except (ClusterCrossSlotError, ClusterDownError, AskError):
            raise self._unusable(_CLUSTER) from None
        except redis.RedisError as error:
            raise self._unusable(str(error).rstrip(". ").rpartition(". ")[2]) from None

    def check(self) -> None:
        """A cluster, a replica and a Sentinel all answer PING, so this is a write to two keys."""
        with self.connection() as server:
            try:
                server.smove(*_PROBE_KEYS, "nothing")
            except redis.ResponseError as error:
                if "unknown command" in str(error) and "sentinel_masters" in server.info():
                    raise self._unusable(_SENTINEL) from None
                raise

    def _unusable(self, cause: str) -> QueueUnavailable:
        return QueueUnavailable(f"Cannot use Redis at {self._place}: {cause}.")

    def names(self) -> set[str]:
        with self.connection() as server:
            return {name.decode() for name in server.smembers(_KNOWN_QUEUES)}

    def length(self, queue: str) -> int:
        with self.connection() as server:
            return int(server.llen(queue_key(queue)))

    def wake(self, queue: str, count: int) -> int:
        """Add up to `count` messages. Returns how many."""
        count = min(count, MAX_WAKE_UPS - self.length(queue))
        if count <= 0:
            return 0
        with self.connection() as server:
            server.sadd(_KNOWN_QUEUES, queue)
            server.lpush(queue_key(queue), *(_wake_message(queue) for _ in range(count)))
        return count

    def drop(self, queue: str, count: int) -> None:
        """Remove the oldest `count` messages."""
        if count > 0:
            with self.connection() as server:
                server.ltrim(queue_key(queue), 0, -count - 1)

    def set_busy(self, queue: str, workers: Collection[str]) -> None:
        with self.connection() as server, server.pipeline() as transaction:
            transaction.delete(busy_key(queue))
            if workers:
                transaction.rpush(busy_key(queue), *sorted(workers))
            transaction.execute()

    def mark_busy(self, queue: str, worker: str, is_busy: bool) -> None:
        with self.connection() as server, server.pipeline() as transaction:
            transaction.sadd(_KNOWN_QUEUES, queue).lrem(busy_key(queue), 0, worker)
            if is_busy:
                transaction.rpush(busy_key(queue), worker)
            transaction.execute()

    def announce_end(self, token: str) -> None:
        with self.connection() as server:
            server.publish(_end_channel(token), b"")

    @contextmanager
    def listening_for_end(self, token: str) -> Iterator[Callable[[float], None]]:
        """Gives a `sleep` that `announce_end` cuts short."""

        def sleep(seconds: float) -> None:
            with self.connection():
                subscription.get_message(timeout=seconds)

        with self.connection() as server, server.pubsub() as subscription:
            subscription.subscribe(_end_channel(token))
            subscription.get_message(timeout=_TIMEOUT_SECONDS)  # the confirmation
            yield sleep

    def take_turn(self, name: str, seconds: float) -> bool:
        """Returns True to only one caller in each period."""
        with self.connection() as server:
            lifetime_ms = int(seconds * 1000) + 1
            return bool(server.set(f"batchmill:turn:{name}", 1, nx=True, px=lifetime_ms))


def _wake_message(queue: str) -> str:
    """Celery's protocol 2, written out so that submitting need not import Celery."""
    message = {
        "body": "[[], {}, {}]",
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {"task": WAKE_TASK, "id": str(uuid.uuid4())},
        "properties": {
            "delivery_tag": str(uuid.uuid4()),
            "delivery_info": {"exchange": "", "routing_key": queue_key(queue)},
        },
    }
    return json.dumps(message)
