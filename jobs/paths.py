"""Local paths, as users write them."""

import os
from pathlib import Path

LOCAL_STORE = "batchmill-store"  # for the commands that work with no store named


def expand(path: str) -> Path:
    """With ~ spelled out. Unlike Path.expanduser, it leaves a name like ~old.jsonl alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    usual = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/batchmill"
    return expand(os.environ.get("BATCHMILL_CACHE") or usual)
