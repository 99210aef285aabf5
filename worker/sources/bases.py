"""Which base a model has, and whether it will do."""

import os
from pathlib import Path

from batchmill.worker.errors import ModelError
from batchmill.worker.models.adapter import is_adapter, read_adapter
from batchmill.worker.models.config import ADAPTER_FILE, read_config
from batchmill.worker.sources.names import is_folder, is_hub_id


def located(base: str) -> str:
    """A name that means the same in any directory."""
    return os.path.abspath(os.path.expanduser(base)) if is_folder(base) else base  # noqa: PTH100, PTH111


def named_by(name: str, folder: Path) -> str | None:
    """The base that the model `name` asks for, if its files in `folder` are an adapter's."""
    if not is_adapter(folder):
        return None
    adapter = read_adapter(folder)
    if not (base := adapter.base):
        raise ModelError(f"The LoRA adapter's {ADAPTER_FILE} names no base. Name it with --base.")
    if name.startswith("s3://") or is_folder(name):
        base = located(base)
    elif not is_hub_id(base):  # a stranger's file must not point a worker at its own disk or bucket
        raise ModelError(
            f"This adapter is on the hub, and its base {base[:200]!r} is not. Name the base with "
            "--base."
        )
    has_branch = adapter.base_branch and is_hub_id(base) and "@" not in base
    return f"{base}@{adapter.base_branch}" if has_branch else base


def source_name(base: str) -> str:
    """With a revision, no machine takes a hub id for one of its own folders."""
    return f"{base}@main" if is_hub_id(base) and "@" not in base else base


def check(own: Path, base: Path) -> None:
    """Refuse what can be refused from the settings of the two."""
    if is_adapter(base):
        raise ModelError("It is an adapter itself, and adapters cannot be stacked.")
    if is_adapter(own) and (settings := read_config(base).quantization):
        method = settings.values.get("quant_method") or "its quantization_config"
        raise ModelError(
            f"It is quantized ({method}), and an adapter is merged only into float weights, "
            "which --quantize can then round."
        )
