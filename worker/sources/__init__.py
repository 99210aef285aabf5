"""Where models come from: a folder, S3 or a hub. No torch.

`pin` says what a name stands for now, and `fetch` gives exactly that, or fails. Both raise
ModelError for the model's own fault, and ModelUnavailable for anything that may pass.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from batchmill.jobs.paths import expand
from batchmill.jobs.state.pins import Pin
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.models.adapter import is_adapter
from batchmill.worker.models.config import ADAPTER_FILE
from batchmill.worker.sources import bases, joined
from batchmill.worker.sources.names import source_of
from batchmill.worker.sources.source import in_background

GiveUp = Callable[[], bool]
_UNTIL_EXIT = ExitStack()


def _never() -> bool:
    return False


def pin(name: str) -> str:
    """A hub commit, or a digest of the model's files. It does not cover a base."""
    with _machine_faults(name):
        return source_of(name).pin()


def base_of(name: str, revision: str, given: str | None, give_up: GiveUp = _never) -> str | None:
    """Where the model's base is, if it has one. `given` is --base. Nothing of the base is read."""
    if given:
        return bases.located(given)
    with ExitStack() as holds:
        folder = fetch(name, revision, weights=False, give_up=give_up, holds=holds)
        return bases.named_by(name, folder)


def pin_base(base: str) -> str:
    with _about_base(base):
        return pin(bases.source_name(base))


def pin_with_base(name: str, given: str | None = None) -> str:
    """Both steps, for the commands that run on one machine and have no guards."""
    revision = pin(name)
    base = base_of(name, revision, given)
    return str(Pin(revision, base, pin_base(base))) if base else revision


def fetch(
    name: str,
    revision: str,
    *,
    weights: bool = True,
    give_up: GiveUp = _never,
    holds: ExitStack = _UNTIL_EXIT,
) -> Path:
    """A local folder with that revision's settings and tokenizer, and its `weights` if wanted.

    Its files, and its base's, are safe from eviction until `holds` is closed.
    """
    download = partial(_download, give_up=give_up, holds=holds)
    pinned = Pin.parse(revision)
    if not pinned.base:
        return download(name, revision, weights)

    def base_folder(weights: bool) -> Path:
        with _about_base(pinned.base):
            return download(bases.source_name(pinned.base), pinned.base_revision, weights)

    own, base = download(name, pinned.revision, False), base_folder(False)
    with _about_base(pinned.base):
        bases.check(own, base)
    if weights:
        own = download(name, pinned.revision, True)
        base = base_folder(is_adapter(own))  # a whole model borrows only small files
    with _machine_faults(name):
        return joined.join(own, base, weights)


def preview(name: str, given: str | None) -> Path:
    """The model's settings and tokenizer as they are now. No weights are hashed or fetched."""
    own = _small_files(name)
    if not (base := bases.located(given) if given else bases.named_by(name, own)):
        return own
    with _about_base(base):
        folder = _small_files(bases.source_name(base))
        bases.check(own, folder)
    with _machine_faults(name):
        return joined.join(own, folder, weights=False)


def _small_files(name: str) -> Path:
    folder = expand(name)
    if any(os.path.isfile(folder / file) for file in ("config.json", ADAPTER_FILE)):  # noqa: PTH113
        return folder.absolute()
    return fetch(name, pin(name), weights=False)


def _download(name: str, revision: str, weights: bool, give_up: GiveUp, holds: ExitStack) -> Path:
    with _machine_faults(name):
        own = ExitStack()  # a download that outlives its caller still holds its folder
        download = in_background(source_of(name).fetch, revision, weights, own)
        holds.callback(download.add_done_callback, lambda _: own.close())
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


@contextmanager
def _about_base(base: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"The base {base}: {error} --base can name another.") from error
