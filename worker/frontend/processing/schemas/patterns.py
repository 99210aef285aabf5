"""A schema's patterns: as the check matches them, and without what no grammar can hold."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from batchmill.jobs.requests.errors import shown
from batchmill.worker.frontend.processing.schemas.normalizing import UnusableSchema

_ESCAPE = r"\\(?:[pPxu]\{[^{}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|k<\w+>|[1-9]\d*|.)"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[\^?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\(\?P=\w+\)"
    r"|\((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*:|>))?|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_BACKREFERENCE = re.compile(r"\\[1-9]\d*|\\k<\w+>|\(\?P=\w+\)")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ANYTHING = r"[\s\S]"
# As in JavaScript and in llguidance, these are ASCII, though `\p{L}` is not.
_ASCII = {
    r"\d": "0-9",
    r"\w": "0-9A-Z_a-z",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
}
_RESPELT = {
    "$": r"\Z",  # Python's `$` also matches before a last line break
    r"\z": r"\Z",
    "[^]": _ANYTHING,
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
}
_MAX_UNROLLED = 300_000  # `regex` writes out the least number of each repetition


class _Group(NamedTuple):
    opener: str
    items: "list[str | _Group]"

    def __str__(self) -> str:
        return f"{self.opener}{_text(self.items)})"


_Items = list[str | _Group]


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    """Its `search` takes a timeout. Raises UnusableSchema."""
    try:
        if _unrolled(_parse(pattern)) > _MAX_UNROLLED:
            raise UnusableSchema(f"the pattern {shown(pattern)} repeats too much")
        source = "".join(map(_respelt, _TOKEN.findall(pattern)))
        return regex.compile(source, regex.V1 if "&&" in source else regex.V0, cache_pattern=False)
    except (regex.error, OverflowError, RecursionError, ValueError) as error:
        raise UnusableSchema(f"the pattern {shown(pattern)} is not valid: {error}") from None


def conjuncts(pattern: str) -> list[str]:
    """Patterns that all match where this one does: its leading look-aheads, then the rest."""
    items, found = _parse(pattern), []
    if items[:1] != ["^"] or "|" in items:
        return [pattern]
    items = items[1:]
    while items and isinstance(first := items[0], _Group) and first.opener in ("(?=", "(?!"):
        if items[1:] and _is_quantifier(items[1]):
            break
        inner = first.items[1:] if first.items[:1] == ["^"] else first.items
        if first.opener == "(?!":
            found += _negated(inner)
        else:
            found.append("|".join("^" + _text(branch) for branch in _branches(inner)))
        items = items[1:]
    return [*found, "^" + _text(items)]


def relaxations(pattern: str) -> list[str]:
    """Patterns that match at least what this one does, the closest first."""
    items = _parse(_TOKEN.sub(lambda token: _portable(token[0]), pattern))
    return [pattern, _text(_relaxed(items, ())), _text(_relaxed(items, ("^", "$")))]


def _parse(pattern: str) -> _Items:
    stack = [_Group("", [])]
    for token in _TOKEN.findall(pattern):
        if token.startswith("(") and not token.endswith(")"):
            stack[-1].items.append(group := _Group(token, []))
            stack.append(group)
        elif token == ")" and len(stack) > 1:
            stack.pop()
        else:
            stack[-1].items.append(token)
    return stack[0].items


def _text(items: _Items) -> str:
    return "".join(map(str, items))


def _branches(items: _Items) -> list[_Items]:
    cuts = [-1, *(at for at, item in enumerate(items) if item == "|"), len(items)]
    return [items[cuts[n] + 1 : cuts[n + 1]] for n in range(len(cuts) - 1)]


def _is_quantifier(item: str | _Group) -> bool:
    return isinstance(item, str) and (item in "*+?" or (item[0] == "{" and len(item) > 1))


def _unrolled(items: _Items) -> int:
    sizes = [0]
    for item in items:
        if isinstance(item, _Group):
            sizes.append(_unrolled(item.items) + 1)
        elif _is_quantifier(item):
            least = item[1:-1].partition(",")[0] or item.count("+")
            sizes[-1] *= int(least) + 1
        else:
            sizes.append(1)
    return sum(sizes)


def _respelt(token: str) -> str:
    if token in _RESPELT:
        return _RESPELT[token]
    if token in _ASCII:
        return f"[{_ASCII[token]}]"
    if token.startswith(r"\k<"):
        return r"\g" + token[2:]
    return re.sub(rf"({_ESCAPE})(-(?!\]))?", _respelt_escape, token)


def _respelt_escape(found: re.Match[str]) -> str:
    escape, hyphen = found[1], found[2] or ""
    if escape in _ASCII:  # in `[\w-.]` the hyphen stands for itself
        return _ASCII[escape] + hyphen.replace("-", r"\-")
    if escape.startswith((r"\x{", r"\u{")):
        return rf"\U{int(escape[3:-1], 16):08x}{hyphen}"
    return found[0]


def _portable(token: str) -> str:
    return {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": _ANYTHING}.get(token, token)


def _negated(items: _Items) -> list[str]:
    """A pattern for the texts that do not start with `items`, where there is a short one."""
    match items:
        case [str(one)] if others := _complement(one):
            return [f"^$|^{others}"]
        case [str(one), "*", "$"] if others := _complement(one):
            return [others]
        case [".", "*", str(one)] if others := _complement(one):
            return [f"^{others}*$"]
        case ["$"]:
            return [_ANYTHING]
    return []


def _complement(token: str) -> str | None:
    """The characters that a token of one character does not match."""
    if token.startswith("[") and len(token) > 3:
        return "[" + token[2:] if token[1] == "^" else "[^" + token[1:]
    is_one = re.fullmatch(r"\\[^A-Za-z0-9]|\\[dDwWsSnrt]|[\w /:,@#_-]", token)
    return f"[^{token}]" if is_one else None


def _relaxed(items: _Items, anchors: tuple[str, ...], is_inner: bool = False) -> _Items:
    """Drop assertions, and those of `anchors` that are within a group."""
    kept: _Items = []
    for at, item in enumerate(items):
        if isinstance(item, _Group) and item.opener not in _LOOK_AROUND:
            opener = "(?:" if item.opener == "(?>" else item.opener
            kept.append(_Group(opener, _relaxed(item.items, anchors, True)))
        elif isinstance(item, _Group) or item in (r"\b", r"\B") or (is_inner and item in anchors):
            kept += ["(?:)"] * any(map(_is_quantifier, items[at + 1 : at + 2]))
        else:
            kept.append(f"(?:{_ANYTHING}*)" if _BACKREFERENCE.fullmatch(item) else item)
    return kept
