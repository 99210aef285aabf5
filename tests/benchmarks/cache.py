"""What the benchmarks download or convert once: models, and the rivals' environments."""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from processes import say
from random_model import write_random_qwen3_5

CACHE = Path(os.environ.get("BENCH_CACHE", Path.home() / ".cache" / "batchmill-bench"))

DENSE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRID_MODEL = str(CACHE / "random-Qwen3.5-0.8B")

_MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_OPTIONAL_FILES = ("generation_config.json", "special_tokens_map.json")


def model_folder(model):
    """Downloads the model file by file, since some mirrors cannot list a repository."""
    if model == HYBRID_MODEL:
        return cached(Path(model).name, partial(write_random_qwen3_5, model_folder(DENSE_MODEL)))
    for name in _OPTIONAL_FILES:
        with suppress(EntryNotFoundError):
            hf_hub_download(model, name)
    paths = [hf_hub_download(model, name) for name in _MODEL_FILES]
    return Path(paths[0]).parent


def cached(name, make):
    """The path of a file or folder that `make(path)` writes once. Half-made ones are made anew."""
    path = CACHE / name
    whole = path.with_name(path.name + ".whole")
    if not (whole.exists() and path.exists()):
        say(f"making {path}")
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path)
        whole.touch()
    return path
