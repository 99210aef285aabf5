"""Uploaded files. Each is its content, and a metadata document that makes it visible."""

import re
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile

from batchmill.jobs.files import expiry
from batchmill.jobs.files.file import File, Position, read_ahead
from batchmill.jobs.state.catalog import newest_first
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import CheckedDocument, new_token

ID = re.compile(r"file-([0-9]{13})-([0-9a-f]{12})")  # its position, so a cursor outlives its file
_METADATA, _CONTENTS = "files/notes/", "files/contents/"


class Metadata(CheckedDocument):
    filename: str
    bytes: int
    lifetime: int | None
    content_checksum: str | None = None


def new_id() -> tuple[str, str]:
    """An id, and the key at which to store the content before `publish`."""
    file_id = _id_at(Position(int(time.time() * 1000), new_token()))
    return file_id, content_key(file_id)


def publish(store: Store, file_id: str, metadata: Metadata) -> File:
    position = position_of(file_id)
    assert position, "the id is not from new_id"
    file = _describe(position, metadata)
    if file.expires_at:
        expiry.add(store, file_id, file.expires_at)
    store.put(metadata_key(position), metadata.encode())
    return file


def position_of(file_id: str) -> Position | None:
    match = ID.fullmatch(file_id)
    return Position(int(match[1]), match[2]) if match else None


def metadata_key(position: Position) -> str:
    return f"{_METADATA}{newest_first(position.created_ms / 1000)}.{_id_at(position)}"


def content_key(file_id: str) -> str:
    return _CONTENTS + file_id


def older_than(store: Store, moment: float, orphans: float) -> Iterator[tuple[str, float]]:
    """The id and time of each upload before `moment`, whether or not it can be read.

    Content that a crash has left without metadata counts, if it was written before `orphans`.
    """
    for entry in store.entries(_METADATA, _METADATA + newest_first(moment)):
        file_id = entry.key.rpartition(".")[2]
        if (position := position_of(file_id)) and entry.key == metadata_key(position):
            yield file_id, position.created_ms / 1000
    for entry in store.entries(_CONTENTS):
        file_id = entry.key.removeprefix(_CONTENTS)
        if position := position_of(file_id):
            if position.created_ms / 1000 >= orphans:
                return
            if entry.modified_at < orphans and not store.get(metadata_key(position)):
                yield file_id, position.created_ms / 1000


def find(store: Store, position: Position) -> File | None:
    metadata = Metadata.read(store, metadata_key(position), partial(_rebuild, store, position))
    return _describe(position, metadata) if metadata else None


def listing(store: Store, after: Position | None, oldest: bool) -> Iterator[File]:
    cursor = metadata_key(after) if after else ""
    keys: Iterable[str] = (each.key for each in store.entries(_METADATA, "" if oldest else cursor))
    if oldest:
        keys = reversed(list(takewhile(lambda key: not cursor or key < cursor, keys)))
    parsed = ((key, position_of(key.rpartition(".")[2])) for key in keys)
    positions = (position for key, position in parsed if position and key == metadata_key(position))
    return read_ahead(store, positions, lambda position: filter(None, [find(store, position)]))


def _id_at(position: Position) -> str:
    return f"file-{position.created_ms:013d}-{position.token}"


def _describe(position: Position, metadata: Metadata) -> File:
    file_id, size = _id_at(position), metadata.bytes
    expires_at = metadata.lifetime and position.created_ms // 1000 + metadata.lifetime
    key, checksum = content_key(file_id), metadata.content_checksum or f"{size}-"
    return File(file_id, "batch", metadata.filename, size, expires_at, key, position, checksum)


def _rebuild(store: Store, position: Position) -> Metadata:
    """Infer damaged metadata. The file's name and checksum are lost."""
    file_id = _id_at(position)
    due_at = next((at for at, name, _ in expiry.entries(store) if name == file_id), None)
    return Metadata(
        filename=f"{file_id}.jsonl",
        bytes=store.size_of(content_key(file_id)) or 0,
        lifetime=due_at and due_at - 1 - position.created_ms // 1000,
    )
