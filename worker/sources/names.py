"""Which source a model's name stands for."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from batchmill.worker.errors import ModelNotFound
from batchmill.worker.sources.folder import FolderSource

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.+/-]*))?", re.ASCII)


class Source(Protocol):
    def pin(self) -> str: ...

    def fetch(self, revision: str, weights: bool, holds: ExitStack) -> Path: ...


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None and ".." not in name


def is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112


def source_of(name: str) -> Source:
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
