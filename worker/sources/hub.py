"""A model on a Hugging Face hub. Its revision is a commit.

It is kept in the hub client's usual cache, which other programs share and we never delete from.
Under BATCHMILL_CACHE_GB, a model that is not there already goes into our own cache instead.
Files are asked for by name, since some mirrors cannot list a repository.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from batchmill.jobs.paths import cache_folder
from batchmill.worker.checkpoint.weight_files import files_in
from batchmill.worker.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.models.adapter import is_adapter
from batchmill.worker.models.config import ADAPTER_FILE, read_config
from batchmill.worker.models.pooling import find_pooling_settings
from batchmill.worker.sources import cache
from batchmill.worker.sources.source import (
    SMALL_FILES,
    digest,
    in_background,
    weight_files,
    write_atomically,
)

COMMIT = re.compile(r"[0-9a-f]{40}")
TIMEOUT_SECONDS = 10.0
TIMEOUT_IF_CACHED_SECONDS = 3.0
_DISABLED = "Access to this resource is disabled."


class HubSource:
    def __init__(self, repository: str, branch: str) -> None:
        self._repository = repository
        self._branch = branch
        self._name_in_cache = f"models--{repository.replace('/', '--')}"
        self._shared = self._cache = Path(constants.HF_HUB_CACHE) / self._name_in_cache
        self._found_absent: list[str] = []
        self._is_known_to_exist = False

    def pin(self) -> str:
        """Ask the hub once. If it is down or refuses, use the cached commit, as its client does."""
        if COMMIT.fullmatch(self._branch):
            return self._branch
        references = [self._shared / "refs" / self._branch]
        if cache.bound() is not None:  # the shared one must not name a commit that only we have
            place = {"repository": self._repository, "branch": self._branch}
            references.insert(0, cache_folder() / "refs-1" / digest(place))
        reference, last_seen = references[0], None
        for known in reversed(references):
            with suppress(OSError):
                last_seen = known.read_text().strip()
        if last_seen:
            self._choose_cache(last_seen)
        usable = last_seen is not None and self._is_cached(last_seen)
        try:
            commit = self._current_commit(TIMEOUT_IF_CACHED_SECONDS if usable else TIMEOUT_SECONDS)
        except (ModelUnavailable, ModelNotFound):
            if last_seen and usable:
                return last_seen
            raise
        if commit != last_seen:
            with suppress(OSError):  # the cache may be read-only
                write_atomically(reference, commit)
        return commit

    def fetch(self, revision: str, weights: bool, holds: ExitStack) -> Path:
        self._choose_cache(revision)
        if self._cache != self._shared:
            cache.hold(self._cache.parent, holds)
        folder, get = self._snapshot(revision), partial(self._get, revision)
        # Only the hub can have turned a branch into this commit, or filled the cache.
        is_filled = any((folder / name).is_file() for name in ("config.json", ADAPTER_FILE))
        self._is_known_to_exist = revision != self._branch or is_filled
        try:
            pooling = in_background(find_pooling_settings, folder, get)
            found = [work.result() for work in [in_background(get, name) for name in SMALL_FILES]]
            pooling.result()
            if not any(found):
                raise self._not_found(revision)
            weight_files(folder, get, weights)
        except (ModelUnavailable, ModelNotFound):
            if not self._is_cached(revision):
                raise
            return folder
        # Only now is it sure that a 404 meant the file, and not the model.
        with suppress(OSError):
            for name in self._found_absent:
                write_atomically(self._absence_marker(revision, name), "")
        return folder

    def _choose_cache(self, commit: str) -> None:
        self._cache = self._shared
        if cache.bound() is not None and not self._is_cached(commit):
            place = {"repository": self._repository, "commit": commit}
            self._cache = cache.folder_of("hub", place) / self._name_in_cache

    def _snapshot(self, commit: str) -> Path:
        return self._cache / "snapshots" / commit

    def _absence_marker(self, commit: str, name: str) -> Path:
        return self._cache / ".no_exist" / commit / name

    def _is_cached(self, commit: str) -> bool:
        """Weights are fetched last, so a snapshot that has them has the rest. But transformers,
        which shares the cache, does not fetch the files of sentence-transformers."""
        folder = self._snapshot(commit)

        def known(name: str) -> Path | None:
            if (path := files_in(folder)(name)) or self._absence_marker(commit, name).exists():
                return path
            raise FileNotFoundError(name)

        with suppress(ModelError, FileNotFoundError):
            weight_files(folder, files_in(folder))
            if not is_adapter(folder) and read_config(folder).pooling:
                find_pooling_settings(folder, known)
            borrows = self._absence_marker(commit, "tokenizer.json").exists()  # from its base
            return borrows or (folder / "tokenizer.json").is_file()
        return False

    def _current_commit(self, timeout: float) -> str:
        for name in ("config.json", ADAPTER_FILE):
            if found := self._metadata(self._branch, name, timeout):
                return found[0]
        raise self._not_found(self._branch)

    def _get(self, commit: str, name: str) -> Path | None:
        path = self._snapshot(commit) / name
        if path.is_file():
            return path
        if self._absence_marker(commit, name).exists():
            return None
        # Asking first tells an absent file from an outage, with no wait for the client's retries.
        if (found := self._metadata(commit, name, TIMEOUT_SECONDS)) is None:
            self._found_absent.append(name)
            return None
        cache.make_room(self._cache, f"{name} of {self._repository}", found[1])
        with self._as_model_errors(commit):
            hf_hub_download(self._repository, name, revision=commit, cache_dir=self._cache.parent)
        if not path.is_file():
            raise ModelUnavailable(f"The hub no longer serves {self._repository} at {commit}.")
        return path

    def _metadata(self, revision: str, name: str, timeout: float) -> tuple[str, int] | None:
        """A file's commit and size, or None if there is no such file."""
        with self._as_model_errors(revision):
            url = hf_hub_url(self._repository, name, revision=revision)
            try:
                file = get_hf_file_metadata(url, timeout=timeout)
            except HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return None
                raise
            if not COMMIT.fullmatch(file.commit_hash or ""):
                raise ConnectionError(f"{constants.ENDPOINT} does not answer as a model hub does")
        self._is_known_to_exist = True
        return str(file.commit_hash), file.size or 0

    @contextmanager
    def _as_model_errors(self, revision: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # which HTTP library raises depends on the client's version
            response = getattr(error, "response", None)
            is_hidden = not self._is_known_to_exist and _denies_the_model(response)
            if is_hidden or isinstance(error, HFValidationError):
                raise self._not_found(revision) from error
            raise ModelUnavailable(
                f"Cannot fetch the model {self._repository} from the hub: {_reason(error)}"
            ) from error

    def _not_found(self, revision: str) -> ModelNotFound:
        at = "" if revision == "main" else f" at revision {revision}"
        return ModelNotFound(
            f"'{self._repository}' is neither a folder nor a hub model with a config.json{at}. "
            "Check the name; a private or gated model needs HF_TOKEN."
        )


def _denies_the_model(response: Any) -> bool:
    """Whether a refusal is about the model, and not about our token, a proxy or a CDN."""
    match getattr(response, "status_code", None):
        case 401:  # to a valid token, the hub answers 403 or 404 instead
            return "authorization" not in response.request.headers
        case 403:
            is_gated: bool = response.headers.get("X-Error-Code") == "GatedRepo"
            return is_gated or response.headers.get("X-Error-Message") == _DISABLED
    return False


def _reason(error: Exception) -> str:
    response = getattr(error, "response", None)
    if response is None:
        return str(error).partition("\n")[0] or repr(error)
    said = response.headers.get("X-Error-Message", "")[:300].rstrip(".")
    is_denied = response.status_code in (401, 403)
    advice = ". If this lasts, check the worker's HF_TOKEN." if is_denied else ""
    return f"HTTP {response.status_code}{f' ({said})' if said else ''}{advice}"
