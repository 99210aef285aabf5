"""What can go wrong outside a single line. Each message is a sentence for the user."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")


class BatchmillError(Exception):
    """The root of every error that the client raises."""


class UsageError(BatchmillError):
    """An option or a setting is wrong."""


class InputRefused(BatchmillError):
    """The input cannot be read, or is refused as a whole."""


class JobNotFound(BatchmillError):
    """The store has no such job."""

    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id!r} in this store.")


class JobConflict(BatchmillError):
    """The id is taken by a job with another input or other options."""


class JobUnfinished(BatchmillError):
    """The job has to end first."""


class UnknownFormat(BatchmillError):
    """An object in the store cannot be read. It is raised as one of the two classes below."""


class NewerFormat(UnknownFormat):
    """A later release wrote the object, so this one leaves it alone."""


class Damaged(UnknownFormat):
    """The object is not as it was written. `version` lets a conditional write replace it."""

    def __init__(self, message: str, version: str | None = None) -> None:
        super().__init__(message)
        self.version = version


class Unreadable(NamedTuple):
    """Something that a list must show although it cannot be read."""

    kind: str  # such as job or schedule
    name: str
    message: str
    is_newer: bool = False  # a later release wrote it, which is no damage

    @classmethod
    def of(cls, kind: str, name: str, error: UnknownFormat) -> "Unreadable":
        return cls(kind, name, str(error), isinstance(error, NewerFormat))

    @property
    def status(self) -> str:
        return "newer_format" if self.is_newer else "damaged"


class StoreError(BatchmillError):
    """The store refuses: there is no such bucket, or no permission."""


class StoreUnavailable(StoreError):
    """The store is down, overloaded or full. The same call may work later."""


class QueueUnavailable(BatchmillError):
    """Redis cannot be reached."""


def validated(
    model: type[Model], values: Mapping[str, object], refusal: Callable[[str, str], Exception]
) -> Model:
    """None means absent. Raises the `refusal` of the first wrong field's name and its fault."""
    from pydantic import ValidationError  # `--help` should not wait for pydantic

    try:
        return model.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        complaint = error.errors()[0]
    name = ".".join(str(part) for part in complaint["loc"])
    if complaint["type"] == "extra_forbidden":
        raise refusal(name, "there is no such option")
    raise refusal(name, complaint["msg"].removeprefix("Value error, "))
