"""Whether all of a checkpoint has arrived, judged by its listing and its files' headers.

The names are those that worker/sources loads. What is whole but wrong is the loader's to refuse.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from batchmill.jobs.evaluation.checkpoints.folders import File, Tree
from batchmill.jobs.requests.errors import shown

_CONFIG, _ADAPTER, _TOKENIZER = "config.json", "adapter_config.json", "tokenizer.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_TEMPLATE, _JSON_TEMPLATE = "chat_template.jinja", "chat_template.json"
_SETTINGS = (
    _CONFIG,
    _ADAPTER,
    "generation_config.json",
    "special_tokens_map.json",
    _JSON_TEMPLATE,
    _TOKENIZER_SETTINGS,
    _TOKENIZER,
)
_INDEX = ".index.json"
_WEIGHTS = re.compile(r"(model|pytorch_model|gptq_model-\w+-[-\w]+g)\.(safetensors|bin)")
_ADAPTER_WEIGHTS = re.compile(r"adapter_model\.(safetensors|bin)")
_MAX_JSON_BYTES = 100_000_000  # the limit of a safetensors header
_PICKLE_START, _ZIP_END, _ZIP_END_BYTES = b"\x80", b"PK\x05\x06", 22
# Some writers set a file's length first. In an older file, a hole may just stand for zeros.
_SPARSE_SECONDS = 600


class Contents:
    """The files in one checkpoint's folder."""

    def __init__(self, tree: Tree, address: str) -> None:
        self.files: Mapping[str, File] = tree.files(address)
        self._tree = tree
        self._address = address

    def lack(self, has_base: bool, chats: bool, settle: float | None = None) -> str | None:
        """What is yet to arrive, if anything. A base lends its tokenizer and chat template."""
        return next(self._lacks(has_base, chats, settle), None)

    def _lacks(self, has_base: bool, chats: bool, settle: float | None) -> Iterator[str]:
        if settle and any(self._age(name) < settle for name in self.files):
            yield f"its files have changed in the last {settle:g} seconds ('settle')"
        is_adapter = _ADAPTER in self.files
        if not is_adapter and _CONFIG not in self.files:
            yield f"it has no {_CONFIG} or {_ADAPTER}"
        yield from self._lacking_weights(_ADAPTER_WEIGHTS if is_adapter else _WEIGHTS)
        borrows = has_base or is_adapter
        if not borrows and _TOKENIZER not in self.files:
            yield f"it has no {_TOKENIZER}; 'base' can lend one"
        if not borrows and chats and not self._has_template():
            yield "it has no chat template; 'base' can lend one"
        if chats and _TEMPLATE in self.files and not self.files[_TEMPLATE].size:
            yield f"{_TEMPLATE} is cut short"
        for name in _SETTINGS:
            if name in self.files and self._json(name) is None:
                yield f"{name} is cut short"

    def _lacking_weights(self, kind: re.Pattern[str]) -> Iterator[str]:
        found = [name for name in self.files if kind.fullmatch(name.removesuffix(_INDEX))]
        if not found:
            yield "it has no weights, or no index of their shards"
            return
        first = min(found, key=lambda name: (".safetensors" not in name, name))
        shards = self._shards(first) if first.endswith(_INDEX) else [first]
        if not shards:
            yield f"{first} is cut short"
        for name in shards:
            if name not in self.files:
                yield f"{first} lists {shown(name)}, which is missing"
        for name in shards:
            is_whole = self._is_safetensors if name.endswith(".safetensors") else self._is_pickle
            if not is_whole(name):
                yield f"{name} is cut short"
            if self._age(name) < _SPARSE_SECONDS and self._tree.is_sparse(self._path(name)):
                yield f"{name} is still being written"

    def _shards(self, index: str) -> list[str]:
        with suppress(LookupError, TypeError, AttributeError):
            return sorted(set(map(str, self._json(index)["weight_map"].values())))
        return []

    def _has_template(self) -> bool:
        if _TEMPLATE in self.files or _JSON_TEMPLATE in self.files:
            return True
        settings = self._json(_TOKENIZER_SETTINGS) if _TOKENIZER_SETTINGS in self.files else None
        return isinstance(settings, dict) and bool(settings.get("chat_template"))

    def _is_safetensors(self, name: str) -> bool:
        """The header says where the last tensor ends."""
        size, length = self.files[name].size, int.from_bytes(self._read(name, 0, 8), "little")
        if length > min(size - 8, _MAX_JSON_BYTES):
            return False
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            header = json.loads(self._read(name, 8, length))
            ends = [it["data_offsets"][1] for key, it in header.items() if key != "__metadata__"]
            return bool(8 + length + max(ends, default=0) <= size)
        return False

    def _is_pickle(self, name: str) -> bool:
        """torch writes a zip file, whose directory comes last. Its older format has no end mark."""
        size = self.files[name].size
        if size < _ZIP_END_BYTES:
            return False
        if self._read(name, 0, 1) == _PICKLE_START:
            return True
        return self._read(name, size - _ZIP_END_BYTES, 4) == _ZIP_END

    def _json(self, name: str) -> Any:
        with suppress(ValueError, RecursionError):
            return json.loads(self._read(name, 0, min(self.files[name].size, _MAX_JSON_BYTES)))
        return None

    def _read(self, name: str, start: int, length: int) -> bytes:
        return self._tree.read(self._path(name), start, length)

    def _age(self, name: str) -> float:
        return time.time() - self.files[name].changed_at

    def _path(self, name: str) -> str:
        return f"{self._address}/{name}"
