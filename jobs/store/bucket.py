"""Calls to one S3 bucket: retried through brief trouble, and explained when they fail."""

import base64
import hashlib
import random
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, TypeVar

import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config

from batchmill.jobs.errors import StoreError, StoreUnavailable

Result = TypeVar("Result")

_CONFIG = Config(
    connect_timeout=3,
    read_timeout=20,
    max_pool_connections=64,
    retries={"mode": "standard", "total_max_attempts": 1},  # `with_retries` covers bodies too
    request_checksum_calculation="when_required",  # some S3 servers refuse the default
    response_checksum_validation="when_required",
)
_ATTEMPTS = 9
_ATTEMPTS_AT_FIRST_CONTACT = 4  # a wrong address should be reported quickly
_PATIENCE_SECONDS = 45
_DECLINED = {"NoSuchKey", "NoSuchUpload", "PreconditionFailed", "InvalidRange"}
_TRANSIENT = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "RequestTimeout",
    "SlowDown",
}
_MESSAGE_LENGTH = 600
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


class Declined(Exception):
    """S3 works, and says that the key is absent or that a condition does not hold."""

    def __init__(self, code: str) -> None:
        self.code = code
        self.on_retry = False


def _add_content_md5(request: Any, **_: object) -> None:
    """Object Lock and batch deletes need a checksum, and this is the one that all servers know."""
    for name in ("Content-MD5", "x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm"):
        del request.headers[name]
    body = request.data if isinstance(request.data, bytes) else request.data.getvalue()
    digest = hashlib.md5(body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _send_at_once(request: Any, **_: object) -> None:
    """To wait for "100 Continue" before a small body would double a write's round trips."""
    del request.headers["Expect"]


class Bucket:
    def __init__(self, name: str) -> None:
        self.name = name
        self._has_answered = False
        try:
            self._client = botocore.session.get_session().create_client("s3", config=_CONFIG)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StoreError(f"The AWS settings are wrong: {error}.") from None
        self._client.meta.events.register("before-sign.s3.PutObject", _send_at_once)
        for operation in ("PutObject", "UploadPart", "DeleteObjects"):
            self._client.meta.events.register(f"before-sign.s3.{operation}", _add_content_md5)

    def call(self, operation: str, **arguments: Any) -> Any:
        return self.with_retries(lambda: self.once(operation, **arguments))

    def once(self, operation: str, **arguments: Any) -> Any:
        """A single attempt, for use within `with_retries`."""
        try:
            reply = getattr(self._client, operation)(Bucket=self.name, **arguments)
        except exceptions.ClientError as error:
            self._has_answered = True
            raise self._explain(error) from None
        self._has_answered = True
        return reply

    def with_retries(self, attempt: Callable[[], Result]) -> Result:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for number in count(1):
            try:
                return attempt()
            except Declined as declined:
                declined.on_retry = number > 1
                raise
            except StoreUnavailable as error:
                trouble = error
            except _BROKEN_CONNECTION as error:
                trouble = StoreUnavailable(
                    f"Cannot reach S3 at {self._client.meta.endpoint_url} ({type(error).__name__})."
                )
            except exceptions.NoCredentialsError:
                raise StoreError(
                    "There are no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                ) from None
            except exceptions.BotoCoreError as error:
                reason = " ".join(str(error).split()).partition(": Bucket name must")[0]
                raise StoreError(f"Cannot use the bucket {self.name!r}: {reason}.") from None
            limit = _ATTEMPTS if self._has_answered else _ATTEMPTS_AT_FIRST_CONTACT
            if number >= limit or time.monotonic() > deadline:
                break
            time.sleep(min(0.05 * 2**number, 1.5) * random.uniform(0.5, 1))
        raise trouble

    def _explain(self, error: exceptions.ClientError) -> Exception:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code in _DECLINED:
            return Declined(code)
        if code == "NoSuchBucket":
            return StoreError(f"The bucket {self.name!r} does not exist.")
        answer = described(error.response.get("Error", {}))
        sentence = f"S3 answered {answer} to {error.operation_name} in the bucket {self.name!r}"
        if code in _TRANSIENT or status in (200, 408, 429) or (status >= 500 and status != 501):
            return StoreUnavailable(f"{sentence}.")
        if status in (401, 403):
            sentence += ": check the address, the credentials and their policy"
        return StoreError(f"{sentence}.")


def described(error: Mapping[str, Any]) -> str:
    """S3's code for an error, and its own words, which often name the cause."""
    message = " ".join(str(error.get("Message") or "").split())[:_MESSAGE_LENGTH].rstrip(".")
    return f"{error.get('Code')} ({message})" if message else str(error.get("Code"))
