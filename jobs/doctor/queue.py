"""Tries each kind of Redis command, on keys of its own which it removes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from batchmill.jobs.broker.queues import Queues
from batchmill.jobs.doctor.outcomes import ProbeResult, attempt, expect
from batchmill.jobs.errors import QueueUnavailable
from batchmill.jobs.store.versioned import new_token

_KINDS = ("list", "set", "hash", "lock")
_PATIENCE_SECONDS = 2


def try_redis(queues: Queues) -> list[ProbeResult]:
    key = f"batchmill:probe:{new_token()}"

    def connected(probe: Callable[[Any, str], None]) -> None:
        with queues.connection() as server:
            probe(server, key)

    try:
        return [attempt(name, partial(connected, probe)) for name, probe in _PROBES.items()]
    finally:
        with suppress(QueueUnavailable), queues.connection() as server:
            server.delete(*(f"{key}:{kind}" for kind in _KINDS))


def _wait_on_lists(server: Any, key: str) -> None:
    server.lpush(f"{key}:list", "first", "second")
    taken = server.brpop([f"{key}:none", f"{key}:list"], 1)
    expect(taken and taken[1] == b"first", "BRPOP does not give what LPUSH added.")
    server.ltrim(f"{key}:list", 0, -2)
    expect(server.llen(f"{key}:list") == 0, "LTRIM leaves the list as it was.")


def _transact(server: Any, key: str) -> None:
    with server.pipeline() as transaction:
        transaction.sadd(f"{key}:set", "a").rpush(f"{key}:list", "a").lrem(f"{key}:list", 0, "a")
        transaction.execute()
    expect(server.smembers(f"{key}:set"), "A transaction has no effect.")


def _run_script(server: Any, key: str) -> None:
    script = "redis.call('RPOP', KEYS[1]) return redis.call('HSET', KEYS[2], 'a', 'b')"
    server.eval(script, 2, f"{key}:list", f"{key}:hash")
    expect(server.hget(f"{key}:hash", "a") == b"b", "A script has no effect.")


def _lock(server: Any, key: str) -> None:
    wins = [bool(server.set(f"{key}:lock", 1, nx=True, px=60_000)) for _ in range(2)]
    expect(wins == [True, False], "SET NX does not keep a second caller out.")
    server.pexpire(f"{key}:lock", 60_000)


def _publish(server: Any, key: str) -> None:
    with server.pubsub() as subscription:
        subscription.subscribe(key)
        subscription.get_message(timeout=_PATIENCE_SECONDS)  # the confirmation
        server.publish(key, b"")
        expect(subscription.get_message(timeout=_PATIENCE_SECONDS), "A message does not arrive.")


_PROBES = {
    "blocking pop from two lists": _wait_on_lists,
    "transaction on two keys": _transact,
    "script on two keys": _run_script,
    "expiring lock": _lock,
    "publish and subscribe": _publish,
}
