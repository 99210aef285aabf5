"""Where models come from: a folder, S3 or a hub. No torch.

`pin` says what a name stands for now, and `fetch` gives exactly that, or fails. Both raise
ModelError for the model's own fault, and ModelUnavailable for anything that may pass.
"""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from batchmill.worker.errors import ModelNotFound, ModelUnavailable
from batchmill.worker.sources.folder import FolderSource
from batchmill.worker.sources.source import in_background

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.+/-]*))?", re.ASCII)


class Source(Protocol):
    def pin(self) -> str: ...

    def fetch(self, revision: str, weights: bool) -> Path: ...


def pin(name: str) -> str:
    """A hub commit, or a digest of the model's files."""
    with _machine_faults(name):
        return _source(name).pin()


def fetch(
    name: str, revision: str, *, weights: bool = True, give_up: Callable[[], bool] = lambda: False
) -> Path:
    """A local folder with that revision's settings and tokenizer, and its `weights` if wanted."""
    with _machine_faults(name):
        download = in_background(_source(name).fetch, revision, weights)
        while not wait([download], timeout=0.1).done:
            if give_up():  # the download goes on, and its files serve the next attempt
                raise ModelUnavailable("The worker stopped waiting for the model's files.")
        return download.result()


@contextmanager
def _machine_faults(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelUnavailable(f"Cannot read or store the model {name}: {error}.") from error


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
