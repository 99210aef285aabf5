"""Where models come from: a folder, S3 or a hub. No torch.

`pin` says what a name stands for now, and `fetch` gives exactly that, or fails. Both raise
ModelError for the model's own fault, and ModelUnavailable for anything that may pass.
"""

import re
from collections.abc import Callable
from pathlib import Path

from batchmill.worker.errors import ModelNotFound
from batchmill.worker.sources.folder import FolderSource
from batchmill.worker.sources.source import Source, in_background, machine_faults, wait_for

__all__ = ["fetch", "pin"]

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.+/-]*))?", re.ASCII)


def pin(name: str) -> str:
    """A hub commit, or a digest of the model's files."""
    with machine_faults(name):
        return _source(name).pin()


def fetch(
    name: str, revision: str, *, weights: bool = True, give_up: Callable[[], bool] = lambda: False
) -> Path:
    """A local folder with that revision's settings and tokenizer, and its `weights` if wanted."""
    with machine_faults(name):
        return wait_for(in_background(_source(name).fetch, revision, weights), give_up)


def _source(name: str) -> Source:
    # boto3 and huggingface_hub take over 0.1 s each to import, and a worker seldom needs both.
    if name.startswith("s3://"):
        from batchmill.worker.sources.s3 import S3Source

        return S3Source(name)
    if folder := FolderSource.find(name):
        return folder
    if (hub_id := _HUB_ID.fullmatch(name)) and ".." not in name:
        from batchmill.worker.sources.hub import HubSource

        return HubSource(hub_id[1], hub_id[2] or "main")
    raise ModelNotFound(
        f"There is no model folder '{name}' on this machine. A model is a folder, "
        "a hub id (owner/name, with an optional @revision) or s3://bucket/prefix."
    )
