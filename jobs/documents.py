"""JSON documents in the store, each with its format version."""

import json
import uuid
from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from batchmill.jobs.errors import StoreError, UnknownFormat
from batchmill.jobs.store import Store

_NO_VERSION = f'"{"0" * 32}"'


def new_token() -> str:
    return uuid.uuid4().hex[-12:]


class Document(BaseModel):
    # Fields that a later release adds within this format survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True)

    format: Literal[1] = 1

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def read(cls, store: Store, key: str) -> Self | None:
        return cls.read_versioned(store, key)[0]

    @classmethod
    def read_versioned(cls, store: Store, key: str) -> tuple[Self | None, str | None]:
        found = store.get(key)
        if found is None:
            return None, None
        try:
            return cls.model_validate_json(found.data), found.version
        except ValidationError as error:
            is_newer = any(complaint["loc"] == ("format",) for complaint in error.errors())
            why = "has a format that this release does not know" if is_newer else "is damaged"
            raise UnknownFormat(f"{store.address}/{key} {why}.") from None

    @classmethod
    def update(cls, store: Store, key: str, change: Callable[[Self], object]) -> Self | None:
        """Apply `change` in place and write the result, again and again until no rival is quicker.

        Returns the document as stored, or None if there is none.
        """
        while True:
            document, version = cls.read_versioned(store, key)
            if document is None:
                return None
            before = document.encode()
            change(document)
            after = document.encode()
            if after == before or store.swap(key, after, version):
                return document


def check_store(store: Store) -> None:
    """Refuse a store of another format, or one on which two writers could both win."""
    key = "store.json"

    def marker() -> bytes:
        return json.dumps({"format": 1, "probe": new_token()}).encode()

    if Document.read(store, key) is None:
        store.create(key, marker())
    wins = store.both(
        lambda: store.create(key, marker()), lambda: store.swap(key, marker(), _NO_VERSION)
    )
    if any(wins):
        raise StoreError(
            f"{store.address} ignores conditional writes (If-None-Match, If-Match), so results "
            "could be lost or doubled there: use a store that honours them."
        )
