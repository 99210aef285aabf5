"""Tries each operation of the store, in a folder of its own which it removes."""

import random
from contextlib import suppress
from functools import partial

from batchmill.jobs.doctor.outcomes import ProbeResult, attempt, expect
from batchmill.jobs.errors import StoreError
from batchmill.jobs.store import Store
from batchmill.jobs.store.s3 import PART_BYTES
from batchmill.jobs.store.versioned import new_token

_RIVALS = 4


def try_store(store: Store) -> list[ProbeResult]:
    folder = f"probe-{new_token()}/"
    try:
        return [attempt(name, partial(probe, store, folder)) for name, probe in _PROBES.items()]
    finally:
        with suppress(StoreError):  # one by one, as the batch delete may be what failed
            for entry in list(store.entries(folder)):
                store.delete(entry.key)


def _write_read_delete(store: Store, folder: str) -> None:
    key = f"{folder}plain"
    for data in (b"", b"second"):
        store.put(key, data)
        found = store.get(key)
        expect(found and found.data == data, "A read does not give what was just written.")
    store.delete(key)
    expect(store.get(key) is None, "A deleted object is still there.")


def _create(store: Store, folder: str) -> None:
    wins = store.map(lambda rival: store.create(f"{folder}created", b"%d" % rival), range(_RIVALS))
    expect(sum(wins) == 1, f"{sum(wins)} of {_RIVALS} rivals won with If-None-Match; one should.")


def _replace(store: Store, folder: str) -> None:
    key = f"{folder}replaced"
    store.put(key, b"first")
    found = store.get(key)
    versions = store.map(
        lambda rival: store.swap(key, b"%d" % rival, found.version if found else None),
        range(_RIVALS),
    )
    won = [version for version in versions if version]
    expect(len(won) == 1, f"{len(won)} of {_RIVALS} rivals won with If-Match; one should.")
    expect(store.swap(key, b"last", won[0]), "If-Match refuses the ETag that a write returned.")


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
        expect(found == keys[start:], "A listing does not give the keys just written.")


def _read_range(store: Store, folder: str) -> None:
    key, data = f"{folder}ranged", b"0123456789"
    store.put(key, data)
    for start in (3, len(data)):
        expect(_rest(store, key, start) == data[start:], "A ranged read gives other bytes.")


def _upload(store: Store, folder: str) -> str | None:
    """Upload three parts, since some servers have rules for all parts but the last."""
    key, data = f"{folder}uploaded", random.randbytes(2 * PART_BYTES + 1000)

    def upload(content: bytes) -> bool:
        with store.upload(key) as target:
            target.write(content)
            return target.commit()

    expect(upload(data) and _rest(store, key, 0) == data, "The parts do not make up the object.")
    if upload(bytes(PART_BYTES)):
        return "If-None-Match is ignored there, so a late assembler can write a job's files again."
    return None


def _delete_folder(store: Store, folder: str) -> None:
    store.put(f"{folder}last", b"")
    store.delete_folder(folder)
    expect(not any(store.entries(folder)), "Deleted objects are still listed.")


def _rest(store: Store, key: str, start: int) -> bytes | None:
    if stream := store.open(key, start):
        with stream:
            return stream.read()
    return None


_PROBES = {
    "write, read and delete": _write_read_delete,
    "conditional create": _create,
    "conditional replace": _replace,
    "replace of a missing key": _replace_missing,
    "listing from a key": _list,
    "ranged read": _read_range,
    "multipart upload": _upload,
    "batch delete": _delete_folder,
}
