"""A model's JSON files, read with errors that name the file and the field."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from batchmill.worker.errors import ModelError, ModelUnavailable

T = TypeVar("T")


def read_optional(path: Path) -> bytes | None:
    """One of a model's small files, if it exists. An I/O error is not the model's fault."""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError as error:
        raise ModelUnavailable(f"Cannot read {path}: {error.strerror}.") from error


@dataclass(frozen=True)
class Fields:
    """A JSON object. A null counts as absent; a field with no default is required."""

    source: str
    values: Mapping[str, Any]

    @staticmethod
    def read(path: Path) -> "Fields":
        """A missing file has no fields."""
        data = read_optional(path)
        try:
            values = {} if data is None else json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path.name} is not valid JSON: {error}.") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path.name} should hold a JSON object.")
        return Fields(path.name, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __bool__(self) -> bool:
        return bool(self.values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        return Fields(self.source, {**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Fields":
        return Fields(self.source, {**self.values, **values})

    def first_of(self, *keys: str) -> str:
        """Which of a field's spellings is in use."""
        return next((key for key in keys if key in self), keys[0])

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(key, default, (int, float), "a whole number")
        if not (least <= value < 2**31 and value == int(value)):
            raise self.invalid(key, f"a whole number of at least {least}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, (bool, int), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a string"))

    def items(self, key: str, kind: type[T]) -> list[T]:
        """A list, for which a single item may stand."""
        value = self.values[key] if key in self else []
        items = value if isinstance(value, list) else [value]
        items = [int(i) if isinstance(i, float) and i.is_integer() else i for i in items]
        if any(type(item) is not kind for item in items):
            raise self.invalid(key, f"a list of {kind.__name__}")
        return items

    def numbers(self, key: str) -> list[float]:
        """A list of numbers of at least 0. transformers writes infinity as an object."""
        items = self._get(key, [], (list,), "a list of numbers")
        items = [math.inf if item == {"__float__": "Infinity"} else item for item in items]
        if not all(type(item) in (int, float) and item >= 0 for item in items):
            raise self.invalid(key, "a list of numbers of at least 0")
        return [float(item) for item in items]

    def choice(self, key: str, default: str, allowed: Collection[str]) -> str:
        if (value := self.text(key, default)) not in allowed:
            raise self.invalid(key, " or ".join(allowed))
        return value

    def section(self, key: str) -> "Fields":
        return Fields(f"{self.source}'s {key}", self._get(key, {}, (dict,), "an object"))

    def sections(self) -> dict[str, "Fields"]:
        return {key: self.section(key) for key in self.values}

    def invalid(self, key: str, expected: str) -> ModelError:
        found = json.dumps(self.values.get(key))[:80]
        return ModelError(f"{key} in {self.source} should be {expected}, not {found}.")

    def _get(self, key: str, default: object, kinds: tuple[type, ...], expected: str) -> Any:
        if key not in self:
            if default is None:
                raise ModelError(f"{self.source} has no {key}.")
            return default
        if type(self.values[key]) not in kinds:
            raise self.invalid(key, expected)
        return self.values[key]
