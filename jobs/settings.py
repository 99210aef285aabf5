"""The operator's settings: each comes from a flag, or else from BATCHMILL_<NAME>."""

import base64
import binascii
import os
import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from batchmill.jobs import durations
from batchmill.jobs.errors import UsageError, validated

_HUB_ID = re.compile(r"(?!.*\.\.)\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.+/-]*)?", re.ASCII)
_LONGEST_PATIENCE_SECONDS = 3600
_PUBLIC_URL = re.compile(r"https?://[\w.:\[\]-]{1,300}(/[\w.~%/-]{0,500})?", re.ASCII)
EVENT_TYPES = (
    *("batch.completed", "batch.failed", "batch.expired", "batch.cancelled"),
    *("evaluation.regressed", "evaluation.inconclusive", "evaluation.failed"),
    *("schedule.skipped", "schedule.failed"),
)


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _event_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """A misspelt pattern would silence the alerts that it was meant to let through."""
    for pattern in patterns or ("",):
        if not any(fnmatchcase(kind, pattern) for kind in EVENT_TYPES):
            raise ValueError(f"{pattern[:80]!r} matches none of {', '.join(EVENT_TYPES)}")
    return patterns


def _public_url(url: str) -> str:
    if not _PUBLIC_URL.fullmatch(url):
        example = "https://batchmill.example.com"
        raise ValueError(f"give the server's address, such as {example}, with no password or query")
    return url


Seconds = Annotated[float, Field(gt=0, le=86_400)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_split)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    store: str | None = None
    redis: str | None = Field(None, repr=False)  # may hold a password
    lease_seconds: Seconds = 30
    checkpoint_seconds: Seconds = 10
    models: Patterns = ("*",)
    api_key: SecretStr | None = None
    webhook_url: str | None = Field(None, pattern=r"^https?://[^/\s]+\S*$", repr=False)
    webhook_secret: SecretStr | None = None
    webhook_format: Literal["json", "slack"] = "json"
    webhook_events: Annotated[Patterns, AfterValidator(_event_patterns)] = ("*",)
    public_url: Annotated[str, AfterValidator(_public_url)] | None = None
    keep: Annotated[float, Field(gt=0), BeforeValidator(durations.age)] | None = None  # seconds

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the environment. A flag that is not None wins."""
        values = {name: os.environ.get(_variable(name)) or None for name in cls.model_fields}
        values |= {name: value for name, value in flags.items() if value is not None}
        return validated(cls, values, _refusal)

    @model_validator(mode="after")
    def _webhook_is_signed(self) -> Self:
        try:
            key = self.webhook_key()
        except binascii.Error:
            raise ValueError(
                "BATCHMILL_WEBHOOK_SECRET: whsec_ must be followed by base64"
            ) from None
        if self.webhook_url and not key and self.webhook_format != "slack":
            raise ValueError(
                "BATCHMILL_WEBHOOK_URL needs BATCHMILL_WEBHOOK_SECRET to sign with, unless "
                "BATCHMILL_WEBHOOK_FORMAT is slack"
            )
        return self

    def webhook_key(self) -> bytes:
        secret = self.webhook_secret.get_secret_value() if self.webhook_secret else ""
        if secret.startswith("whsec_"):
            return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        return secret.encode()

    def wants_event(self, kind: str) -> bool:
        is_listed = any(fnmatchcase(kind, pattern) for pattern in self.webhook_events)
        return self.webhook_url is not None and is_listed

    def patience(self, attempts: int) -> float:
        """How long a submitter is left alone. It doubles, as the input may simply be large."""
        return min(self.lease_seconds * 2.0 ** min(attempts, 20), _LONGEST_PATIENCE_SECONDS)

    def model_patterns(self) -> list[str]:
        """BATCHMILL_MODELS, in a form that holds in any directory: a job's folders are absolute."""
        if "*" in self.models:
            return ["*"]
        return sorted({*self.models, *map(posixpath.abspath, self.models)})

    def allows_model(self, name: str) -> bool:
        return covers(self.model_patterns(), name)


def covers(patterns: Collection[str], name: str) -> bool:
    """Whether a pattern matches the model `name`, with or without its @revision."""
    if "*" in patterns:
        return True
    if ".." in name.split("/"):  # `/models/*` must not cover `/models/../secret`
        return False
    spellings = [name] if posixpath.isabs(name) else [name, name.partition("@")[0]]
    return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def offers(patterns: Collection[str], name: str) -> bool:
    """Whether a server's callers may use the model. `*` covers no folder and no S3 address."""
    if is_hub_id(name):
        return covers(patterns, name)
    places = [pattern for pattern in patterns if pattern.startswith(("/", "s3://"))]
    return ".." not in name.split("/") and any(fnmatchcase(name, place) for place in places)


def _variable(name: str) -> str:
    return f"BATCHMILL_{name.upper()}"


def _refusal(name: str, why: str) -> UsageError:
    return UsageError(f"{_variable(name)}: {why}." if name else f"{why}.")
