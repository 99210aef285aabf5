"""The rule for every object in a request: a field is honoured, harmless, or refused by name."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from batchmill.jobs.requests.errors import UNSUPPORTED, field_refusal, suggestion


def as_integer(value: Any) -> Any:
    """Data frames write 16 as 16.0. Past 2**53 a float may have lost digits, and stays one."""
    is_whole = isinstance(value, float) and abs(value) < 2**53 and value.is_integer()
    return int(value) if is_whole else value


Integer = Annotated[int, BeforeValidator(as_integer)]


class RequestObject(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    # Fields that cannot change the answer.
    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    # Fields that are not implemented, each with the values at which it asks for nothing.
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    @cache
    def honoured(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def known(cls) -> frozenset[str]:
        return cls.honoured().union(cls.HARMLESS, cls.NEUTRAL)

    @classmethod
    def is_harmless(cls, name: str) -> bool:
        return name in cls.HARMLESS

    @model_validator(mode="before")
    @classmethod
    def _drop_or_refuse_extras(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        honoured = cls.honoured()
        kept = {}
        for name, value in given.items():
            if value is None:
                continue
            if name in honoured:
                kept[name] = value
            elif not cls.is_harmless(name) and value not in cls.NEUTRAL.get(name, ()):
                if name not in cls.NEUTRAL and (hint := suggestion(name, cls.known())):
                    raise field_refusal(name, f"is not a known field.{hint}")
                raise field_refusal(name, "is not supported; remove it.", UNSUPPORTED)
        return kept
