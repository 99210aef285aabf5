"""What the sources have in common."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from batchmill.worker.checkpoint.weight_files import (
    adapter_weight_file,
    dense_weight_files,
    find_weight_files,
)
from batchmill.worker.errors import ModelError
from batchmill.worker.models.adapter import is_adapter, read_adapter
from batchmill.worker.models.config import ADAPTER_FILE, QUANTIZATION_FILES, read_config

T = TypeVar("T")

TEMPLATE_FOLDER = "additional_chat_templates/"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", f"{TEMPLATE_FOLDER}tool_use.jinja")

# With `find_pooling_settings`, everything but the weights that an answer may depend on.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    ADAPTER_FILE,
    *QUANTIZATION_FILES,
)


def weight_files(
    folder: Path, get: Callable[[str], Path | None], wanted: bool = True
) -> list[Path]:
    """Refuse what the settings in `folder` show cannot run, and only then `get` the large files."""
    if is_adapter(folder):
        read_adapter(folder)
        return [adapter_weight_file(get)] if wanted else []
    config = read_config(folder)
    return [*dense_weight_files(config, get), *find_weight_files(config, get)] if wanted else []


def digest(facts: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def changed_since_pinned(name: str) -> ModelError:
    return ModelError(
        f"The model {name} has changed since this job began, and one job never mixes two "
        "versions. Restore its files, or submit a new job."
    )


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    draft.write_text(text)
    draft.replace(path)


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Run `work` in a daemon thread. A pool's threads would keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="model-fetch", daemon=True).start()
    return future
