"""The files of the HTTP API: uploads, and a view of each finished job's two result files."""

import heapq
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from operator import attrgetter
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar

from batchmill.jobs.errors import Damaged, NewerFormat, UnknownFormat
from batchmill.jobs.options import JobOptions
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import ERRORS, OUTPUT, Job, job_key
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum_text, verified
from batchmill.jobs.store.versioned import CheckedDocument, new_token

_NOTES, _CONTENTS, _EXPIRING = "files/notes/", "files/contents/", "files/expiring/"
_UPLOAD_ID = re.compile(r"file-([0-9]{13})-([0-9a-f]{12})")
_RESULT_ID = re.compile(r"file-(output|errors)-(.+)")
_EXPIRING_KEY = re.compile(rf"{_EXPIRING}([0-9]{{11}})-(.+)")
_RESULT_NAMES = {"output": OUTPUT, "errors": ERRORS}
_READS_AT_ONCE = 64

Name = TypeVar("Name")


class Place(NamedTuple):
    """A file's position in a list. An upload's id spells it out, so a cursor outlives its file."""

    created_ms: int
    token: str
    kind: str = ""

    @property
    def upload_id(self) -> str:
        return f"file-{self.created_ms:013d}-{self.token}"

    @property
    def rank(self) -> tuple[int, str, str]:
        """Newest first, as the store's keys are."""
        return -self.created_ms, self.token, self.kind


class File(NamedTuple):
    id: str
    purpose: Literal["batch", "batch_output"]
    filename: str
    bytes: int
    expires_at: float | None
    key: str  # of its content
    place: Place
    checksum: str  # only its length, if an earlier release stored it

    def has_expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at


class _Note(CheckedDocument):
    """Makes an upload's content a file."""

    filename: str
    bytes: int
    lifetime: int | None
    content_checksum: str | None = None


def new_upload() -> tuple[str, str]:
    """An id, and the key for its content. `publish` makes a file of that."""
    file_id = Place(int(time.time() * 1000), new_token()).upload_id
    return file_id, _CONTENTS + file_id


def publish(
    store: Store,
    file_id: str,
    filename: str,
    size: int,
    lifetime: int | None,
    checksum: str | None = None,
) -> File:
    place = _upload_place(file_id)
    assert place, "the id is not from new_upload"
    note = _Note(filename=filename, bytes=size, lifetime=lifetime, content_checksum=checksum)
    file = _upload(place, note)
    if file.expires_at:
        _look_again(store, file_id, file.expires_at)
    store.put(_note_key(place), note.encode())
    return file


def result_id(manifest: Manifest, kind: str) -> str | None:
    """As at OpenAI, there is none before the job has ended, and none for an empty file."""
    has_lines = manifest.is_finished and manifest.files[_RESULT_NAMES[kind]].lines
    return f"file-{kind}-{manifest.id}" if has_lines else None


def expire_results(store: Store, job: Job) -> None:
    if job.results_lifetime is not None:
        for kind in _RESULT_NAMES:
            _look_again(store, f"file-{kind}-{job.id}", time.time() + job.results_lifetime)


def find(store: Store, file_id: str) -> File | None:
    file = _find_even_if_expired(store, file_id)
    return file if file and not file.has_expired() else None


def open_content(store: Store, file: File) -> BinaryIO | None:
    """The stream raises Damaged at its end if the content has changed since it was stored."""
    stream = store.open(file.key)
    return stream and verified(stream, file.checksum, f"{store.address}/{file.key}")


def exists(store: Store, key: str, size: int) -> bool:
    """For the price of the object's last byte."""
    last_byte = store.open(key, max(size - 1, 0))
    if last_byte is None:
        return False
    with last_byte:
        last_byte.read()  # so that the connection can be used again
    return True


def stored_size(store: Store, key: str) -> int | None:
    entries = store.entries(key.rpartition("/")[0] + "/", after=key[:-1])
    near = takewhile(lambda entry: entry.key <= key, entries)
    return next((entry.size for entry in near if entry.key == key), None)


def delete(store: Store, file: File) -> None:
    store.delete(file.key)
    if file.purpose == "batch":
        store.delete(_note_key(file.place))


def place_of(store: Store, file_id: str) -> Place | None:
    if match := _RESULT_ID.fullmatch(file_id):
        job = catalog.find(store, match[2])
        return _result_place(job, match[1]) if job else None
    return _upload_place(file_id)


def listing(store: Store, purpose: str | None, after: Place | None, oldest: bool) -> Iterator[File]:
    """Newest first, or `oldest` first. Lazy. A result file stands where its job was created."""
    sources = {"batch": _uploads, "batch_output": _results}
    streams = [it(store, after, oldest) for name, it in sources.items() if purpose in (None, name)]
    for file in heapq.merge(*streams, key=attrgetter("place.rank"), reverse=oldest):
        rank = file.place.rank
        is_beyond = after is None or (rank < after.rank if oldest else rank > after.rank)
        if is_beyond and not file.has_expired():
            yield file


def _look_again(store: Store, file_id: str, at: float) -> None:
    store.put(f"{_EXPIRING}{int(at) + 1:011d}-{file_id}", b"")


def sweep(store: Store) -> None:
    """Delete the files that have expired. Raises Damaged once it has seen to all the others."""
    damage = None
    for _, file_id, key in takewhile(lambda it: it[0] <= time.time(), _expiring(store)):
        try:
            with suppress(NewerFormat):
                _expire(store, file_id, key)
        except Damaged as error:
            damage = damage or error
    if damage:
        raise damage


def _expiring(store: Store) -> Iterator[tuple[int, str, str]]:
    """When each file is due, its id and its entry's key, the earliest first."""
    for entry in store.entries(_EXPIRING):
        key = _EXPIRING_KEY.fullmatch(entry.key)
        if key and (_UPLOAD_ID.fullmatch(key[2]) or _RESULT_ID.fullmatch(key[2])):
            yield int(key[1]), key[2], entry.key


def _expire(store: Store, file_id: str, entry_key: str) -> None:
    if _is_yet_to_come(store, file_id):
        return
    file = _find_even_if_expired(store, file_id)
    if file and file.has_expired():
        delete(store, file)
    elif file and file.expires_at:
        _look_again(store, file_id, file.expires_at)
    store.delete(entry_key)


def _is_yet_to_come(store: Store, file_id: str) -> bool:
    match = _RESULT_ID.fullmatch(file_id)
    return bool(match and catalog.find(store, match[2]) and not final_manifest(store, match[2]))


def _find_even_if_expired(store: Store, file_id: str) -> File | None:
    if match := _RESULT_ID.fullmatch(file_id):
        job = catalog.find(store, match[2])
        return next(_results_of(store, job, [match[1]]), None) if job else None
    place = _upload_place(file_id)
    note = place and _Note.read(store, _note_key(place), partial(_rebuild_note, store, place))
    return _upload(place, note) if place and note else None


def _rebuild_note(store: Store, place: Place) -> _Note:
    """The file's name and checksum are lost."""
    file_id = place.upload_id
    due_at = next((at for at, name, _ in _expiring(store) if name == file_id), None)
    return _Note(
        filename=f"{file_id}.jsonl",
        bytes=stored_size(store, _CONTENTS + file_id) or 0,
        lifetime=due_at and due_at - 1 - place.created_ms // 1000,
    )


def _upload_place(file_id: str) -> Place | None:
    match = _UPLOAD_ID.fullmatch(file_id)
    return Place(int(match[1]), match[2]) if match else None


def _note_key(place: Place) -> str:
    return f"{_NOTES}{catalog.newest_first(place.created_ms / 1000)}.{place.upload_id}"


def _upload(place: Place, note: _Note) -> File:
    file_id = place.upload_id
    expires_at = note.lifetime and place.created_ms // 1000 + note.lifetime
    key, checksum = _CONTENTS + file_id, note.content_checksum or f"{note.bytes}-"
    return File(file_id, "batch", note.filename, note.bytes, expires_at, key, place, checksum)


def _uploads(store: Store, after: Place | None, oldest: bool) -> Iterator[File]:
    cursor = _note_key(after) if after else ""
    keys: Iterable[str] = map(attrgetter("key"), store.entries(_NOTES, "" if oldest else cursor))
    if oldest:
        keys = reversed(list(takewhile(lambda key: not cursor or key < cursor, keys)))
    places = ((key, _upload_place(key.rpartition(".")[2])) for key in keys)
    ids = (place.upload_id for key, place in places if place and key == _note_key(place))
    return _read_each(store, ids, lambda it: filter(None, [_find_even_if_expired(store, it)]))


def _result_place(job: Job, kind: str) -> Place:
    return Place(round(job.created_at * 1000), job.token, kind)


def _results(store: Store, after: Place | None, oldest: bool) -> Iterator[File]:
    def read(entry: tuple[str, str]) -> Iterable[File]:
        job_id, token = entry
        job = catalog.find(store, job_id)
        kinds = sorted(_RESULT_NAMES, reverse=oldest)
        return _results_of(store, job, kinds) if job and job.token == token else ()

    cursor = _just_before(after) if after else None
    entries: Iterable[tuple[str, str]] = catalog.created(store, cursor)
    if oldest:
        older = set(islice(entries, 1, None)) if after else set()
        entries = reversed(list(takewhile(lambda it: it not in older, catalog.created(store))))
    return _read_each(store, iter(entries), read)


def _just_before(place: Place) -> Job:
    """As much of a job as the index needs. With no id, it sorts ahead of any job at that place."""
    facts: dict[str, Any] = {"id": "", "token": place.token, "options": JobOptions()}
    return Job.model_construct(created_at=place.created_ms / 1000, **facts)


def _results_of(store: Store, job: Job, kinds: Iterable[str]) -> Iterator[File]:
    manifest = final_manifest(store, job.id)
    if manifest is None or manifest.timing.finished_at is None:
        return
    lifetime = job.results_lifetime
    expires_at = None if lifetime is None else manifest.timing.finished_at + lifetime
    for kind in kinds:
        name = _RESULT_NAMES[kind]
        key, size = job_key(job.id, name), manifest.files[name].bytes
        if (file_id := result_id(manifest, kind)) and exists(store, key, size):
            filename, place = f"{job.id}_{name}", _result_place(job, kind)
            checksum = checksum_text(size, manifest.files[name].sha256)
            yield File(file_id, "batch_output", filename, size, expires_at, key, place, checksum)


def _read_each(
    store: Store, names: Iterator[Name], read: Callable[[Name], Iterable[File]]
) -> Iterator[File]:
    def read_known(name: Name) -> list[File]:
        with suppress(UnknownFormat):
            return list(read(name))
        return []

    count = 2  # a short page reads little ahead
    while some := list(islice(names, count)):
        count = min(2 * count, _READS_AT_ONCE)
        for files in store.map(read_known, some):
            yield from files
