"""The special tokens that a tokenizer puts around one text, or around a pair."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_SAMPLE = "a"


class Frame(NamedTuple):
    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    second_type_at: int | None = None  # where token type 1 starts, counted from `between`

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def read_frame(backend: Any, is_pair: bool = False) -> Frame | None:
    """None if the tokenizer does more than put each text once between fixed tokens."""
    size = len(backend.encode(_SAMPLE, add_special_tokens=False).ids)
    framed = backend.encode(_SAMPLE, _SAMPLE if is_pair else None)
    plain = [at for at, is_special in enumerate(framed.special_tokens_mask) if not is_special]
    if not size or len(plain) != size * (1 + is_pair) or plain[size - 1] != plain[0] + size - 1:
        return None
    ids, first_end = framed.ids, plain[size - 1] + 1
    between = ids[first_end : plain[size]] if is_pair else []
    second_type_at = framed.type_ids.index(1) - first_end if 1 in framed.type_ids else None
    return Frame(ids[: plain[0]], between, ids[plain[-1] + 1 :], second_type_at)
