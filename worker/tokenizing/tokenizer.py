"""Text to token ids and back. Each token stands for bytes, so decoding is joining them."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields, read_optional
from batchmill.worker.tokenizing.encoder import Text, TextEncoder
from batchmill.worker.tokenizing.frames import Frame, read_frame
from batchmill.worker.tokenizing.named_classes import (
    ENCODER_CLASSES,
    gives_token_types,
    split_as_named_class,
)
from batchmill.worker.tokenizing.stages import steps_of
from batchmill.worker.tokenizing.token_table import TokenTable

# A batch of texts gets one thread, as the other cores belong to the engine.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write the bytes that do not print as the letters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_LETTER_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, backend: Any, settings: dict[str, Any], decodes: bool = True) -> None:
        """`settings` is tokenizer_config.json. An encoder's tokens are never made text again."""
        self._backend = backend
        self.settings = settings
        backend.no_padding()
        backend.no_truncation()

        self.named_tokens = {
            name: text
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(text := _content(token), str)
        }
        added = backend.get_added_tokens_decoder()
        self.added = {token: entry.content for token, entry in added.items()}
        named = set(map(backend.token_to_id, self.named_tokens.values()))
        self.special_ids = frozenset(t for t, entry in added.items() if entry.special or t in named)
        last_plain: int = backend.get_vocab_size(with_added_tokens=False) - 1
        self.size = max([last_plain, *self.added]) + 1

        steps = {step["type"]: step for step in steps_of(backend.decoder)}
        self._is_byte_level = "ByteLevel" in steps
        if decodes and steps and not steps.keys() & {"ByteLevel", "Metaspace", "Replace"}:
            raise ModelError("Only byte-level and SentencePiece tokenizers are supported.")
        self._between_tokens = b"" if steps else b" "
        # SentencePiece starts a text with a space that is not part of it.
        self.pads_start = not self._is_byte_level and (
            "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

        self.token_bytes = TokenTable(self._bytes_of)
        self.visible_bytes = TokenTable(
            lambda token: b"" if token in self.special_ids else self.token_bytes[token]
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With `add_special_tokens`, text that has its own BOS does not get a second."""
        return self.encoder.encode(Text(text, add_special_tokens))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The ids as a text of their own. Bytes that are not UTF-8 become U+FFFD."""
        table = self.visible_bytes if skip_special_tokens else self.token_bytes
        text = b"".join(map(table.__getitem__, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_start else text

    def added_id(self, text: str) -> int | None:
        """The id of the added token, such as a tag, that is spelt `text`."""
        token: int | None = self._backend.token_to_id(text)
        return token if token in self.added else None

    def spells_added_token(self, text: str) -> bool:
        return any(spelling in text for spelling in self.added.values())

    def end_ids(self, configured: Iterable[int]) -> frozenset[int]:
        """Every end-of-sequence id: those of the model's configuration, and the tokenizer's."""
        own = self._named_id("eos_token")
        return frozenset(configured).union(() if own is None else (own,))

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self._backend, self.token_bytes, self.size, self._named_id("bos_token"))

    @cached_property
    def frame(self) -> Frame | None:
        return read_frame(self._backend)

    @cached_property
    def pair_frame(self) -> Frame | None:
        frame = read_frame(self._backend, is_pair=True)
        if frame and not gives_token_types(self.settings):
            return frame._replace(second_type_at=None)
        return frame

    def lower_case(self) -> None:
        """Lower-case all text from now on. Call this before encoding any."""
        steps = [tokenizers.normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = tokenizers.normalizers.Sequence(
            [s for s in steps if s is not None]
        )

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    def to_json(self) -> str:
        text: str = self._backend.to_str()
        return text

    def _named_id(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return None if text is None else self._backend.token_to_id(text)

    def _bytes_of(self, token: int) -> bytes:
        if token in self.added:
            return str(self.added[token]).encode()
        text: str = self._backend.id_to_token(token) or ""  # padding rows have no text
        if self._is_byte_level:
            try:
                return text.translate(_LETTER_BYTES).encode("latin-1")
            except UnicodeEncodeError:
                return text.encode()
        if byte := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        return self._between_tokens + text.replace("▁", " ").encode()


def load_tokenizer(folder: Path) -> Tokenizer:
    data = read_optional(folder / "tokenizer.json")
    if data is None:
        raise ModelError(
            "The model has no tokenizer.json; load its tokenizer with transformers and call "
            "save_pretrained to write one, or borrow another model's with --base."
        )
    named = Fields.read(folder / "special_tokens_map.json").values
    config = Fields.read(folder / "tokenizer_config.json").values
    # As in transformers, special_tokens_map.json wins only over a config of the older layout.
    settings = {**named, **config} if "added_tokens_decoder" in config else {**config, **named}
    family = str(Fields.read(folder / "config.json").values.get("model_type"))
    try:
        backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        _add_listed_tokens(backend, settings.get("added_tokens_decoder") or {})
        split_as_named_class(backend, settings, family)
        return Tokenizer(backend, settings, decodes=family not in ENCODER_CLASSES)
    except (ModelError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic of the library's Rust is not even an Exception
        raise ModelError(f"The model's tokenizer.json cannot be read: {error}.") from None


def _add_listed_tokens(backend: Any, listed: dict[str, dict[str, Any]]) -> None:
    """Some models list added tokens in tokenizer_config.json alone."""
    present = backend.get_added_tokens_decoder()
    options = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    absent = [
        tokenizers.AddedToken(**{key: listed[id_][key] for key in options if key in listed[id_]})
        for id_ in sorted(listed, key=int)
        if int(id_) not in present
    ]
    backend.add_tokens(absent)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
