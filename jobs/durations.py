"""Lengths of time, as users write them."""

import re

_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([smhd]?)")
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?(s|min|h|d)")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds(value: object) -> object:
    """For a pydantic field: a value that is not text is left to the field's own type."""
    if not isinstance(value, str):
        return value
    match = _DURATION.fullmatch(value.strip())
    if not match:
        raise ValueError("give seconds, or a number and a unit such as 90s, 30m, 24h or 7d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def age(text: object) -> float:
    """An age beyond which things are deleted. `30` may mean days and `6m` months, so both fail."""
    match = _AGE.fullmatch(str(text).strip())
    if not match:
        raise ValueError("give a number and a unit (s, min, h or d), such as 30d")
    return float(match[1]) * _UNIT_SECONDS[match[2][0]]
