"""Submitting jobs and reading their results. Only the names below are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from batchmill.jobs.errors import (
    BatchmillError,
    InputRefused,
    JobConflict,
    JobNotFound,
    JobUnfinished,
)

# These need pydantic, which `--help` should not wait for.
_LAZY = {
    "Client": "client",
    "JobOptions": "options",
    "Manifest": "state.manifest",
    "ModelChoice": "options",
    "Record": "records",
}
__all__ = ["BatchmillError", "InputRefused", "JobConflict", "JobNotFound", "JobUnfinished", *_LAZY]

if TYPE_CHECKING:
    from batchmill.jobs.client import Client as Client
    from batchmill.jobs.options import JobOptions as JobOptions
    from batchmill.jobs.options import ModelChoice as ModelChoice
    from batchmill.jobs.records import Record as Record
    from batchmill.jobs.state.manifest import Manifest as Manifest
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
