"""Takes a multipart form apart as it arrives. Its file goes straight to the store."""

from contextlib import suppress

import anyio
from anyio.to_thread import run_sync
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from batchmill.jobs.errors import StoreError, validated
from batchmill.jobs.files import uploads
from batchmill.jobs.files.file import File
from batchmill.jobs.files.uploads import Metadata
from batchmill.jobs.server.api.objects import Expiry
from batchmill.jobs.server.errors import ApiError, too_large
from batchmill.jobs.server.streaming import BLOCK_BYTES
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import Checksum

_ANCHOR, _SECONDS = "expires_after[anchor]", "expires_after[seconds]"
_FIELDS = ("file", "purpose", _ANCHOR, _SECONDS)
_FIELD_BYTES = 255
FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "dependentRequired": {_ANCHOR: [_SECONDS], _SECONDS: [_ANCHOR]},
    "additionalProperties": False,
    "properties": {
        "file": {"type": "string", "format": "binary", "minLength": 1},
        "purpose": {"type": "string", "enum": ["batch"]},
        _ANCHOR: Expiry.model_json_schema()["properties"]["anchor"],
        _SECONDS: Expiry.model_json_schema()["properties"]["seconds"],
    },
}


async def receive_file(request: Request, store: Store, max_bytes: int) -> File:
    """Nothing is left in the store if the upload is refused or cut short."""
    form = _Form(request.headers.get("content-type"), max_bytes)
    file_id, key = uploads.new_id()
    upload = await run_sync(store.upload, key, max_bytes)

    def write() -> None:
        upload.write(form.take())

    def publish(lifetime: int | None) -> File:
        name, size, checksum = form.filename, form.size, str(form.checksum)
        metadata = Metadata(filename=name, bytes=size, lifetime=lifetime, content_checksum=checksum)
        try:
            # Only we know the key, so a commit loses only to its own first attempt, or to an abort.
            if not upload.commit() and not store.exists(key, size):
                raise StoreError(f"The upload of {key} was aborted.")
            return uploads.publish(store, file_id, metadata)
        except StoreError:
            with suppress(StoreError):
                store.delete(key)
            raise

    try:
        async for chunk in request.stream():
            form.parser.write(chunk)
            if len(form.content) >= BLOCK_BYTES:
                await run_sync(write)
        lifetime = form.finish()
        await run_sync(write)
        return await run_sync(publish, lifetime)
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(upload.discard)


class _Form:
    def __init__(self, content_type: str | None, max_bytes: int) -> None:
        self.content = bytearray()  # of the file, since the last `take`
        self.filename = "upload.jsonl"
        self.size = 0
        self.checksum = Checksum()  # of what has been taken
        self._max_bytes = max_bytes
        self._fields: dict[str, bytearray] = {}
        self._name = ""
        self._header, self._value = bytearray(), bytearray()
        self._is_whole = False
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise ApiError(400, "Send the file as multipart/form-data, with 'file' and 'purpose'.")
        self.parser = MultipartParser(
            options[b"boundary"],
            {
                "on_part_begin": lambda: setattr(self, "_name", ""),
                "on_header_field": lambda data, i, j: self._header.extend(data[i:j]),
                "on_header_value": lambda data, i, j: self._value.extend(data[i:j]),
                "on_header_end": self._end_header,
                "on_part_data": self._add_data,
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "_is_whole", True),
            },
        )

    def take(self) -> bytes:
        taken = bytes(self.content)
        self.content.clear()
        self.checksum.update(taken)
        return taken

    def finish(self) -> int | None:
        """Check the form as a whole. Returns the seconds that the file is to be kept for."""
        if not self._is_whole:
            raise FormParserError("it ends before its last boundary")
        for name in ("file", "purpose"):
            if name not in self._fields:
                message = f"The form has no '{name}'."
                raise ApiError(400, message, "missing_required_parameter", name)
        if not self.size:
            raise ApiError(400, "The file is empty.", "invalid_file", "file")
        names = {"anchor": _ANCHOR, "seconds": _SECONDS}
        expiry = {key: self._text(name) for key, name in names.items() if name in self._fields}
        return validated(Expiry, expiry, _invalid_expiry).seconds if expiry else None

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(bytes(self._value))[1]
            name = self._name = options.get(b"name", b"").decode(errors="replace")
            if name not in _FIELDS:
                raise ApiError(400, f"There is no parameter '{name}'.", "unknown_parameter", name)
            if name in self._fields:
                raise ApiError(400, f"The form has more than one '{name}'.", "invalid_value", name)
            self._fields[name] = bytearray()
            if name == "file" and (filename := options.get(b"filename")):
                self.filename = filename.decode(errors="replace")[-_FIELD_BYTES:]
        self._header.clear()
        self._value.clear()

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.size += end - start
            if self.size > self._max_bytes:
                raise too_large("The file", self._max_bytes)
            self.content += memoryview(data)[start:end]
        elif not self._name:
            raise FormParserError("a part has no name")
        elif len(self._fields[self._name]) + end - start > _FIELD_BYTES:
            raise ApiError(400, f"'{self._name}' is too long.", "invalid_value", self._name)
        else:
            self._fields[self._name] += data[start:end]

    def _end_part(self) -> None:
        if self._name == "purpose" and self._text("purpose") != "batch":
            message = f"This server takes only the purpose 'batch', not '{self._text('purpose')}'."
            raise ApiError(400, message, "invalid_value", "purpose")

    def _text(self, name: str) -> str:
        return self._fields[name].decode(errors="replace")


def _invalid_expiry(name: str, why: str) -> ApiError:
    param = f"expires_after.{name}"
    return ApiError(400, f"Invalid '{param}': {why}.", "invalid_value", param)
