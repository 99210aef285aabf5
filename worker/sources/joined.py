"""One folder of links that stands for a model and its base, so that readers see a single model."""

import json
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from batchmill.jobs.paths import cache_folder
from batchmill.worker.checkpoint.weight_files import (
    ADAPTER_WEIGHTS,
    dense_weight_files,
    files_in,
    find_weight_files,
)
from batchmill.worker.fields import Fields
from batchmill.worker.models.adapter import ADAPTER_LINK, is_adapter
from batchmill.worker.models.config import QUANTIZATION_FILES, read_config
from batchmill.worker.models.pooling import find_pooling_settings
from batchmill.worker.sources.cache import JOINED
from batchmill.worker.sources.source import TEMPLATE_FILES, digest
from batchmill.worker.tokenizing.tokenizer import load_tokenizer

_SETTINGS = "tokenizer_config.json"
_TABLE = re.compile(
    r"\.(embed_tokens|embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
_MAX_HEADER_BYTES = 1 << 26

Files = dict[str, Path | str]  # by name: what it links to, or its text


def join(own: Path, base: Path, weights: bool) -> Path:
    """`own` is an adapter, or a whole model that borrows a tokenizer. Its files win."""
    whole = base if is_adapter(own) else own
    files = _present(whole, "config.json", "generation_config.json", *QUANTIZATION_FILES)
    files |= _present(own, "generation_config.json") | _tokenizer(own, base) | _templates(own, base)
    if is_adapter(own):
        files[ADAPTER_LINK] = own
        files |= _resized_config(own, base, weights)

    def link(name: str) -> Path | None:
        if path := files_in(whole)(name):
            files[name] = path
        return path

    find_pooling_settings(whole, link)
    if weights:
        config = read_config(whole)
        find_weight_files(config, link)
        dense_weight_files(config, link)
    return _folder_of(files)


def _present(folder: Path, *names: str) -> Files:
    return {name: path for name in names if (path := files_in(folder)(name))}


def _tokenizer(own: Path, base: Path) -> Files:
    """A slow tokenizer saves its settings and no tokenizer.json, so each is taken by itself."""
    files = _present(base, "tokenizer.json") | _present(own, "tokenizer.json")
    settings = _SETTINGS, "special_tokens_map.json"
    if _present(own, _SETTINGS):
        return files | _present(own, *settings)
    return files | _present(base, *settings) | _present(own, *settings)


def _templates(own: Path, base: Path) -> Files:
    """All of them come from one model, though a template may lie among the other's settings."""
    for folder in (own, base):
        files = _present(folder, *TEMPLATE_FILES)
        if listed := Fields.read(folder / _SETTINGS).values.get("chat_template"):
            files["chat_template.json"] = json.dumps({"chat_template": listed})
        if files and folder == own and not _present(own, _SETTINGS):
            settings = Fields.read(base / _SETTINGS).with_values({"chat_template": None})
            files[_SETTINGS] = json.dumps(settings.values)
        if files:
            return files
    return {}


def _resized_config(adapter: Path, base: Path, weights: bool) -> Files:
    """An adapter that added tokens holds larger embeddings than the base's config.json states."""
    stated, size = read_config(base).vocab_size, _saved_vocabulary(adapter / ADAPTER_WEIGHTS)
    if size is None and not weights and _present(adapter, "tokenizer.json"):
        size = max(stated, load_tokenizer(adapter).size)  # the weights may yet have these rows
    if size in (None, stated):
        return {}
    config = dict(Fields.read(base / "config.json").values)
    (config.get("text_config") or config)["vocab_size"] = size
    return {"config.json": json.dumps(config)}


def _saved_vocabulary(path: Path) -> int | None:
    """The rows of the embeddings in a safetensors file. The loader reports a damaged one."""
    faults = FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError
    with suppress(*faults), path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        for name, entry in json.loads(file.read(length)).items():
            if _TABLE.search(name):
                return int(entry["shape"][0])
    return None


def _folder_of(files: Files) -> Path:
    """It is named by its contents, and gets that name only when it is whole."""
    folder = cache_folder().absolute() / JOINED / digest({n: str(f) for n, f in files.items()})
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
    try:
        draft.chmod(0o755)
        for name, content in files.items():
            (path := draft / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content.absolute())
            else:
                path.write_text(content)
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not folder.is_dir():  # or another worker was quicker
            raise
    return folder
