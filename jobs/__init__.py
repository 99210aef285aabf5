"""Jobs: intake, store, ledger, queue, client and CLI. Only the names below are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchmill.jobs.client import Client
    from batchmill.jobs.errors import (
        BatchmillError,
        InputRefused,
        JobConflict,
        JobNotFound,
        JobUnfinished,
    )
    from batchmill.jobs.options import JobOptions, ModelChoice
    from batchmill.jobs.records import Record
    from batchmill.jobs.state.manifest import Manifest

__all__ = [
    "BatchmillError",
    "Client",
    "InputRefused",
    "JobConflict",
    "JobNotFound",
    "JobOptions",
    "JobUnfinished",
    "Manifest",
    "ModelChoice",
    "Record",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that the CLI starts quickly."""
        for module in ("errors", "records", "options", "state.manifest", "client") * (
            name in __all__
        ):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
