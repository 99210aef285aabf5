"""Tries each operation of the store and each kind of Redis command, and removes what they wrote."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from batchmill.jobs.broker.queues import Queues
from batchmill.jobs.errors import BatchmillError, QueueUnavailable, StoreError
from batchmill.jobs.store import Store, open_store
from batchmill.jobs.store.s3 import PART_BYTES
from batchmill.jobs.store.versioned import check_store, new_token

_RIVALS = 4
_PATIENCE_SECONDS = 2


class ProbeResult(NamedTuple):
    name: str
    ok: bool
    detail: str  # starts with ok, warning or FAILED


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise BatchmillError(otherwise)


def attempt(name: str, probe: Callable[[], str | None]) -> ProbeResult:
    """A probe raises if Batchmill cannot work so, and returns a warning if it works less well."""
    try:
        warning = probe()
    except BatchmillError as error:
        return ProbeResult(name, False, f"FAILED: {error}")
    return ProbeResult(name, True, f"warning: {warning}" if warning else "ok")


def try_store(address: str) -> list[ProbeResult]:
    store, folder = open_store(address), f"probe-{new_token()}/"
    check_store(store)
    try:
        return [attempt(name, partial(run, store, folder)) for name, run in _STORE_PROBES.items()]
    finally:
        with suppress(StoreError):  # one by one, as the batch delete may be what failed
            for entry in list(store.entries(folder)):
                store.delete(entry.key)


def try_redis(url: str) -> list[ProbeResult]:
    queues, key = Queues(url), f"batchmill:probe:{new_token()}"
    queues.check()

    def connected(probe: Callable[[Any, str], None]) -> None:
        with queues.connection() as server:
            probe(server, key)

    try:
        return [attempt(name, partial(connected, probe)) for name, probe in _REDIS_PROBES.items()]
    finally:
        with suppress(QueueUnavailable), queues.connection() as server:
            server.delete(*(f"{key}:{kind}" for kind in ("list", "set", "hash", "lock")))


def _write_read_delete(store: Store, folder: str) -> None:
    key = f"{folder}plain"
    for data in (b"", b"second"):
        store.put(key, data)
        found = store.get(key)
        _expect(found and found.data == data, "A read does not give what was just written.")
    store.delete(key)
    _expect(store.get(key) is None, "A deleted object is still there.")


def _create(store: Store, folder: str) -> None:
    wins = store.map(lambda rival: store.create(f"{folder}created", b"%d" % rival), range(_RIVALS))
    _expect(sum(wins) == 1, f"{sum(wins)} of {_RIVALS} rivals won with If-None-Match; one should.")


def _replace(store: Store, folder: str) -> None:
    key = f"{folder}replaced"
    store.put(key, b"first")
    found = store.get(key)
    versions = store.map(
        lambda rival: store.swap(key, b"%d" % rival, found.version if found else None),
        range(_RIVALS),
    )
    won = [version for version in versions if version]
    _expect(len(won) == 1, f"{len(won)} of {_RIVALS} rivals won with If-Match; one should.")
    _expect(store.swap(key, b"last", won[0]), "If-Match refuses the ETag that a write returned.")


def _replace_missing(store: Store, folder: str) -> str | None:
    if store.swap(f"{folder}missing", b"late", f'"{"0" * 32}"') is None:
        return None
    return "If-Match is ignored there, so a late worker can leave objects of a deleted job behind."


def _list(store: Store, folder: str) -> None:
    keys = [f"{folder}listed/{name}" for name in ("1/a", "1/b", "2/a", "2/b")]
    for key in reversed(keys):
        store.put(key, b"")
    for start, after in ((0, ""), (1, keys[0]), (2, f"{folder}listed/1/c")):
        found = [entry.key for entry in store.entries(f"{folder}listed/", after)]
        _expect(found == keys[start:], "A listing does not give the keys just written.")


def _read_range(store: Store, folder: str) -> None:
    key, data = f"{folder}ranged", b"0123456789"
    store.put(key, data)
    for start in (3, len(data)):
        _expect(_rest(store, key, start) == data[start:], "A ranged read gives other bytes.")


def _upload(store: Store, folder: str) -> str | None:
    """Upload three parts, since some servers have rules for all parts but the last."""
    key, data = f"{folder}uploaded", random.randbytes(2 * PART_BYTES + 1000)

    def upload(content: bytes) -> bool:
        with store.upload(key) as target:
            target.write(content)
            return target.commit()

    _expect(upload(data) and _rest(store, key, 0) == data, "The parts do not make up the object.")
    if upload(bytes(PART_BYTES)):
        return "If-None-Match is ignored there, so a late assembler can write a job's files again."
    return None


def _delete_folder(store: Store, folder: str) -> None:
    store.put(f"{folder}last", b"")
    store.delete_folder(folder)
    _expect(not any(store.entries(folder)), "Deleted objects are still listed.")


def _rest(store: Store, key: str, start: int) -> bytes | None:
    if stream := store.open(key, start):
        with stream:
            return stream.read()
    return None


_STORE_PROBES = {
    "write, read and delete": _write_read_delete,
    "conditional create": _create,
    "conditional replace": _replace,
    "replace of a missing key": _replace_missing,
    "listing from a key": _list,
    "ranged read": _read_range,
    "multipart upload": _upload,
    "batch delete": _delete_folder,
}


def _wait_on_lists(server: Any, key: str) -> None:
    server.lpush(f"{key}:list", "first", "second")
    taken = server.brpop([f"{key}:none", f"{key}:list"], 1)
    _expect(taken and taken[1] == b"first", "BRPOP does not give what LPUSH added.")
    server.ltrim(f"{key}:list", 0, -2)
    _expect(server.llen(f"{key}:list") == 0, "LTRIM leaves the list as it was.")


def _transact(server: Any, key: str) -> None:
    with server.pipeline() as transaction:
        transaction.sadd(f"{key}:set", "a").rpush(f"{key}:list", "a").lrem(f"{key}:list", 0, "a")
        transaction.execute()
    _expect(server.smembers(f"{key}:set"), "A transaction has no effect.")


def _run_script(server: Any, key: str) -> None:
    script = "redis.call('RPOP', KEYS[1]) return redis.call('HSET', KEYS[2], 'a', 'b')"
    server.eval(script, 2, f"{key}:list", f"{key}:hash")
    _expect(server.hget(f"{key}:hash", "a") == b"b", "A script has no effect.")


def _lock(server: Any, key: str) -> None:
    wins = [bool(server.set(f"{key}:lock", 1, nx=True, px=60_000)) for _ in range(2)]
    _expect(wins == [True, False], "SET NX does not keep a second caller out.")
    server.pexpire(f"{key}:lock", 60_000)


def _publish(server: Any, key: str) -> None:
    with server.pubsub() as subscription:
        subscription.subscribe(key)
        subscription.get_message(timeout=_PATIENCE_SECONDS)  # the confirmation
        server.publish(key, b"")
        _expect(subscription.get_message(timeout=_PATIENCE_SECONDS), "A message does not arrive.")


_REDIS_PROBES = {
    "blocking pop from two lists": _wait_on_lists,
    "transaction on two keys": _transact,
    "script on two keys": _run_script,
    "expiring lock": _lock,
    "publish and subscribe": _publish,
}
