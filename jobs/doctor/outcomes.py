"""Runs one probe of a service, and reports its result."""

from collections.abc import Callable
from typing import NamedTuple

from batchmill.jobs.errors import BatchmillError


class ProbeResult(NamedTuple):
    name: str
    ok: bool
    detail: str  # starts with ok, warning or FAILED


class Misbehaves(BatchmillError):
    """The service answered, and did the wrong thing."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Misbehaves(otherwise)


def attempt(name: str, probe: Callable[[], str | None]) -> ProbeResult:
    """A probe raises if Batchmill cannot work so, and returns a warning if it works less well."""
    try:
        warning = probe()
    except BatchmillError as error:
        return ProbeResult(name, False, f"FAILED: {error}")
    return ProbeResult(name, True, f"warning: {warning}" if warning else "ok")
