"""Webhook events that are yet to arrive, kept in the store."""

import json
import re
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from batchmill.jobs.errors import Damaged, NewerFormat, UnknownFormat, Unreadable
from batchmill.jobs.state import catalog
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.store import Entry, Store
from batchmill.jobs.store.checksums import checksum
from batchmill.jobs.store.versioned import Document

KEPT_SECONDS = 3 * 86_400
_FOLDER = "outbox/"
_KEY = re.compile(rf"{_FOLDER}evt_([0-9a-f]+)\.json")
_READ_AT_EACH_END = 200
_JOBS_SEARCHED = 1000


class OutboxEvent(Document):
    id: str
    body: str
    body_checksum: str | None = None
    created_at: float
    attempts: int = 0
    next_at: float = 0
    sender: str = ""
    trouble: str | None = None  # why the latest call failed

    @classmethod
    def of(cls, event_id: str, kind: str, data: dict[str, Any]) -> Self:
        now = time.time()
        event = {"id": event_id, "object": "event", "type": kind, "created_at": int(now)}
        body = json.dumps(event | {"data": data})
        return cls(id=event_id, body=body, body_checksum=checksum(body.encode()), created_at=now)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        is_changed = self.body_checksum not in (None, checksum(self.body.encode()))
        if is_changed or not self.body.startswith(f'{{"id": "{self.id}"'):
            raise ValueError("the body is not as it was written")
        if not {"type", "data"} <= json.loads(self.body).keys():  # old events have no checksum
            raise ValueError("the body is not an event")
        return self

    @property
    def kind(self) -> str:
        return str(json.loads(self.body)["type"])

    @property
    def key(self) -> str:
        return f"{_FOLDER}{self.id}.json"


class Backlog(NamedTuple):
    waiting: int
    events: list[tuple[OutboxEvent, str]]  # with their versions; only some of a long backlog
    damaged: list[Entry]

    @property
    def failing_since(self) -> float | None:
        return min((event.created_at for event, _ in self.events if event.trouble), default=None)

    def failure(self) -> str | None:
        """A message for the operator, if the latest call for some event has failed."""
        failed = [event for event, _ in self.events if event.trouble]
        if not failed:
            return None
        latest = max(failed, key=lambda event: event.created_at)
        waiting = "1 event waits" if self.waiting == 1 else f"{self.waiting:,} events wait"
        return f"The webhook is failing ({latest.trouble}), and {waiting}."

    def damage(self) -> list[Unreadable]:
        what = "is damaged, so its event cannot be sent. Delete it, or it goes after three days."
        return [
            Unreadable("webhook", entry.key.removeprefix(_FOLDER), f"{entry.key} {what}")
            for entry in self.damaged
        ]


def job_ended(token: str, manifest: Manifest) -> OutboxEvent:
    facts = manifest.model_dump(mode="json", include={"id", "status", "request_counts", "metadata"})
    return OutboxEvent.of(f"evt_{token}", f"batch.{manifest.status}", facts)


def add(store: Store, event: OutboxEvent) -> None:
    """Adding an event again has no effect while the first is still waiting."""
    store.create(event.key, event.encode())


def read(store: Store) -> Backlog:
    """Read only the oldest and the newest events, so that a long backlog does not slow a tick."""
    ours = (entry for entry in store.entries(_FOLDER) if _KEY.fullmatch(entry.key))
    entries = sorted(ours, key=lambda entry: entry.modified_at)
    backlog = Backlog(len(entries), [], [])
    del entries[_READ_AT_EACH_END:-_READ_AT_EACH_END]

    def read_one(entry: Entry) -> None:
        rebuild = partial(_rebuild, store, entry.key)
        try:
            with suppress(NewerFormat):
                event, version = OutboxEvent.read_versioned(store, entry.key, rebuild)
                if event and version and event.key == entry.key:
                    backlog.events.append((event, version))
        except Damaged:
            backlog.damaged.append(entry)

    store.map(read_one, entries)
    return backlog


def _rebuild(store: Store, key: str) -> OutboxEvent:
    """The event of a job's end is named after the job's token, and follows from its manifest."""
    event_id = key.removeprefix(_FOLDER).removesuffix(".json")
    for job_id, token in islice(catalog.created(store), _JOBS_SEARCHED):
        with suppress(UnknownFormat):
            if event_id == f"evt_{token}" and (manifest := final_manifest(store, job_id)):
                return job_ended(token, manifest)
    raise Damaged(f"{store.address}/{key} is damaged.")
