"""The files of the HTTP API: uploads and jobs' results, found, listed and expired together."""

import heapq
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from batchmill.jobs.errors import Damaged, NewerFormat
from batchmill.jobs.files import expiry, results, uploads
from batchmill.jobs.files.file import File, Position
from batchmill.jobs.state import catalog
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.store import Store


def find(store: Store, file_id: str) -> File | None:
    file = _find_even_if_expired(store, file_id)
    return file if file and not file.has_expired() else None


def delete(store: Store, file: File) -> None:
    store.delete(file.key)
    if file.purpose == "batch":
        store.delete(uploads.metadata_key(file.position))


def position_of(store: Store, file_id: str) -> Position | None:
    if match := results.ID.fullmatch(file_id):
        job = catalog.find(store, match[2])
        return results.position_of(job, match[1]) if job else None
    return uploads.position_of(file_id)


def listing(
    store: Store, purpose: str | None, after: Position | None, oldest: bool
) -> Iterator[File]:
    """Newest first, or `oldest` first. Lazy. A result file stands where its job was created."""
    kinds = {"batch": uploads.listing, "batch_output": results.listing}
    streams = [kinds[name](store, after, oldest) for name in kinds if purpose in (None, name)]
    for file in heapq.merge(*streams, key=lambda file: file.position.sort_key, reverse=oldest):
        key = file.position.sort_key
        is_beyond = after is None or (key < after.sort_key if oldest else key > after.sort_key)
        if is_beyond and not file.has_expired():
            yield file


def sweep(store: Store) -> None:
    """Delete the files that have expired. Raises Damaged only after it has tried them all."""
    damage = None
    for _, file_id, key in takewhile(lambda entry: entry[0] <= time.time(), expiry.entries(store)):
        try:
            with suppress(NewerFormat):
                _expire(store, file_id, key)
        except Damaged as error:
            damage = damage or error
    if damage:
        raise damage


def _expire(store: Store, file_id: str, entry_key: str) -> None:
    if match := results.ID.fullmatch(file_id):
        if catalog.find(store, match[2]) and not final_manifest(store, match[2]):
            return  # the file's lifetime starts when its job ends
    elif not uploads.ID.fullmatch(file_id):
        return  # a stray object, which is not ours to delete
    file = _find_even_if_expired(store, file_id)
    if file and file.has_expired():
        delete(store, file)
    elif file and file.expires_at:
        expiry.add(store, file_id, file.expires_at)
    store.delete(entry_key)


def _find_even_if_expired(store: Store, file_id: str) -> File | None:
    if match := results.ID.fullmatch(file_id):
        job = catalog.find(store, match[2])
        return next(results.files_of(store, job, [match[1]]), None) if job else None
    position = uploads.position_of(file_id)
    return uploads.find(store, position) if position else None
