"""A store under an S3 prefix."""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO

from batchmill.jobs.errors import StoreError, UsageError
from batchmill.jobs.store.base import Entry, Item, Result, Store, Upload, Versioned
from batchmill.jobs.store.bucket import Bucket, Declined, described

PART_BYTES = 8 << 20  # the least; a larger upload gets larger parts
_MAX_PARTS = 10_000
_PARALLEL_CALLS = 8


class S3Store(Store):
    def __init__(self, address: str) -> None:
        name, _, prefix = address.removeprefix("s3://").partition("/")
        if not name:
            raise UsageError(f"{address!r} names no bucket: write s3://bucket/prefix.")
        self.address = address.rstrip("/")
        self._bucket = Bucket(name)
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""

    def get(self, key: str) -> Versioned | None:
        def fetch() -> Versioned:
            reply = self._bucket.once("get_object", Key=self._prefix + key)
            return Versioned(reply["Body"].read(), reply["ETag"])

        with suppress(Declined):
            return self._bucket.with_retries(fetch)
        return None

    def open(self, key: str, start: int = 0) -> BinaryIO | None:
        with suppress(Declined):
            return io.BufferedReader(_Download(self._bucket, self._prefix + key, start), 1 << 18)
        return None

    def put(self, key: str, data: bytes) -> None:
        self._bucket.call("put_object", Key=self._prefix + key, Body=data)

    def swap(self, key: str, data: bytes, version: str | None) -> str | None:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            reply = self._bucket.call("put_object", Key=self._prefix + key, Body=data, **condition)
        except Declined as declined:
            # A retry can lose to its own first attempt, whose reply never arrived.
            current = self.get(key) if declined.on_retry else None
            return current.version if current and current.data == data else None
        return str(reply["ETag"])

    def upload(self, key: str, expected_bytes: int = 0) -> Upload:
        part_bytes = max(PART_BYTES, 2 * expected_bytes // _MAX_PARTS + 1)
        return _Upload(self._bucket, self._prefix + key, part_bytes)

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        for page in self._pages(folder, after):
            for item in sorted(page, key=lambda item: item["Key"]):
                key = item["Key"].removeprefix(self._prefix)
                if key > after and not key.endswith("/"):
                    yield Entry(key, item["Size"], item["LastModified"].timestamp())

    def delete(self, key: str) -> None:
        with suppress(Declined):
            self._bucket.call("delete_object", Key=self._prefix + key)

    def delete_folder(self, folder: str) -> None:
        for page in self._pages(folder):
            keys = {"Objects": [{"Key": item["Key"]} for item in page], "Quiet": True}
            if failed := self._bucket.call("delete_objects", Delete=keys).get("Errors"):
                raise StoreError(f"Cannot delete {failed[0]['Key']}: {described(failed[0])}.")

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        items = list(items)
        if len(items) < 2:
            return super().map(call, items)
        with ThreadPoolExecutor(_PARALLEL_CALLS) as pool:
            return list(pool.map(call, items))

    def _pages(self, folder: str, after: str = "") -> Iterator[list[dict[str, Any]]]:
        position = {"StartAfter": self._prefix + after} if after else {}
        while True:
            page = self._bucket.call("list_objects_v2", Prefix=self._prefix + folder, **position)
            if page.get("Contents"):
                yield page["Contents"]
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}


class _Download(io.RawIOBase):
    """Reads one version of an object, and picks up where it was when a connection breaks."""

    def __init__(self, bucket: Bucket, key: str, start: int) -> None:
        self._bucket = bucket
        self._key = key
        self._position = start
        self._condition: dict[str, str] = {}
        self._body: Any = None
        self._size = start
        bucket.with_retries(self._connect)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + {io.SEEK_CUR: self._position, io.SEEK_END: self._size}.get(whence, 0)
        if position != self._position and self._body is not None:
            self._body.close()
            self._body = None
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._bucket.with_retries(lambda: self._read(len(buffer)))
        except Declined:
            address = f"s3://{self._bucket.name}/{self._key}"
            raise StoreError(f"{address} changed while it was being read.") from None
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
        super().close()

    def _connect(self) -> None:
        where = {"Range": f"bytes={self._position}-"} if self._position else {}
        try:
            reply = self._bucket.once("get_object", Key=self._key, **where, **self._condition)
        except Declined as declined:
            if declined.code != "InvalidRange":
                raise
            self._body = io.BytesIO()
        else:
            self._condition = {"IfMatch": reply["ETag"]}
            self._body, self._size = reply["Body"], self._position + reply["ContentLength"]

    def _read(self, size: int) -> bytes:
        if self._body is None:
            self._connect()
        body, self._body = self._body, None  # stays None if the read fails
        data: bytes = body.read(size)
        self._body = body
        return data


class _Upload(Upload):
    """One PUT if the object is small, and a multipart upload if not.

    Every part but the last has the same size, as Cloudflare R2 demands.
    """

    def __init__(self, bucket: Bucket, key: str, part_bytes: int) -> None:
        self._bucket = bucket
        self._part_bytes = part_bytes
        self._target: dict[str, str] = {"Key": key}  # and UploadId, while one is open
        self._buffer = bytearray()
        self._parts: list[dict[str, Any]] = []

    def write(self, data: bytes) -> None:
        self._buffer += data
        limit = _MAX_PARTS * self._part_bytes
        if len(self._parts) * self._part_bytes + len(self._buffer) > limit:
            raise StoreError(
                f"{self._target['Key']} does not fit in {_MAX_PARTS:,} parts ({limit:,} bytes)."
            )
        while len(self._buffer) >= self._part_bytes:
            try:
                self._send_part()
            except Declined:
                raise StoreError(f"The upload of {self._target['Key']} was aborted.") from None

    def commit(self) -> bool:
        with suppress(Declined):
            if not self._parts:
                self._call("put_object", Body=bytes(self._buffer), IfNoneMatch="*")
                return True
            if self._buffer:
                self._send_part()
            parts = {"Parts": self._parts}
            self._call("complete_multipart_upload", MultipartUpload=parts, IfNoneMatch="*")
            del self._target["UploadId"]
            return True
        return False

    def discard(self) -> None:
        if "UploadId" in self._target:
            with suppress(Declined, StoreError):
                self._call("abort_multipart_upload")
            del self._target["UploadId"]

    def _send_part(self) -> None:
        if "UploadId" not in self._target:
            self._target["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        number = len(self._parts) + 1
        part = bytes(memoryview(self._buffer)[: self._part_bytes])
        reply = self._call("upload_part", PartNumber=number, Body=part)
        self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})
        del self._buffer[: self._part_bytes]

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._bucket.call(operation, **self._target, **arguments)
