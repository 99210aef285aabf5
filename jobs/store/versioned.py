"""JSON documents in the store, each with its format version."""

import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, NewerFormat, StoreError
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum

# Of a job, schedule or plan that the first release would run wrongly, and so must decline: one with
# an adapter, a base, FP8 at load, an 8-bit cache, or requests of a later kind.
SECOND_FORMAT = 2

_NO_VERSION = f'"{"0" * 32}"'
_CHECKSUM_FIELD = re.compile(rb',"checksum":"([^"]*)"}\Z')


def new_token() -> str:
    return uuid.uuid4().hex[-12:]


class Document(BaseModel):
    # Fields that a later release adds within this format survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True)

    newest_format: ClassVar[int] = 1
    format: int = 1

    @field_validator("format", mode="before")
    @classmethod
    def _is_known(cls, number: object) -> object:
        if number not in range(1, cls.newest_format + 1):
            raise ValueError("this release does not know it")
        return number

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError."""
        document = cls.model_validate_json(data)
        if "format" not in document.model_fields_set:
            raise ValueError("it names no format")
        return document

    @classmethod
    def read(cls, store: Store, key: str, rebuild: Callable[[], Self] | None = None) -> Self | None:
        return cls.read_versioned(store, key, rebuild)[0]

    @classmethod
    def read_versioned(
        cls, store: Store, key: str, rebuild: Callable[[], Self] | None = None
    ) -> tuple[Self | None, str | None]:
        """Raises NewerFormat, or Damaged unless `rebuild` makes a document to take its place."""
        found = store.get(key)
        if found is None:
            return None, None
        try:
            return cls.decode(found.data), found.version
        except ValueError as error:
            if _is_newer(error):
                why = "has a format that this release does not know"
                raise NewerFormat(f"{store.address}/{key} {why}.") from None
        if rebuild is None:
            raise Damaged(f"{store.address}/{key} is damaged.", found.version)
        document = rebuild()
        with suppress(StoreError):  # a reader may have no right to write
            if version := store.swap(key, document.encode(), found.version):
                logs.warning("rebuilt", f"{store.address}/{key} was damaged, and is rebuilt.")
                return document, version
        return document, found.version

    @classmethod
    def update(
        cls,
        store: Store,
        key: str,
        change: Callable[[Self], object],
        rebuild: Callable[[], Self] | None = None,
    ) -> Self | None:
        """Apply `change` in place and write the result, starting over whenever another write wins.

        Returns the document as stored, or None if there is none.
        """
        while True:
            document, version = cls.read_versioned(store, key, rebuild)
            if document is None:
                return None
            before = document.encode()
            change(document)
            after = document.encode()
            if after == before or store.swap(key, after, version):
                return document


class CheckedDocument(Document):
    """A document whose last field is the checksum of the bytes before it.

    It must never be updated in place: an earlier release would keep the stale checksum.
    """

    def encode(self) -> bytes:
        fields = super().encode().removesuffix(b"}")
        return b'%b,"checksum":"%b"}' % (fields, checksum(fields).encode())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if found := _CHECKSUM_FIELD.search(data, max(len(data) - 64, 0)):
            fields = data[: found.start()]
            if found[1] != checksum(fields).encode():
                raise ValueError("the checksum does not match")
            data = fields + b"}"
        return super().decode(data)


def _is_newer(error: ValueError) -> bool:
    """Whether the JSON is whole, and its format is a later number than ours."""
    complaints = error.errors() if isinstance(error, ValidationError) else []
    formats = [complaint["input"] for complaint in complaints if complaint["loc"] == ("format",)]
    return any(isinstance(number, int) and number > 1 for number in formats)


def check_store(store: Store) -> None:
    """Refuse a store of another format, or one on which two writers could both win."""
    key = "store.json"

    def marker() -> bytes:
        return json.dumps({"format": 1, "probe": new_token()}).encode()

    if Document.read(store, key, rebuild=Document) is None:
        store.create(key, marker())
    wins = store.both(
        lambda: store.create(key, marker()), lambda: store.swap(key, marker(), _NO_VERSION)
    )
    if any(wins):
        raise StoreError(
            f"{store.address} ignores conditional writes (If-None-Match, If-Match), so results "
            "could be lost or doubled there: use a store that honours them."
        )
