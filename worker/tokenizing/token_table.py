"""A table over token ids, filled in as they are met."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any


class TokenTable(dict[int, Any]):
    def __init__(self, compute: Callable[[int], Any]) -> None:
        self._compute = compute
        self._dense: list[Any] = []  # for `take`: a list misses the CPU's cache far less often

    def __missing__(self, token: int) -> Any:
        value = self[token] = self._compute(token)
        return value

    def take(self, tokens: Sequence[int]) -> Sequence[Any]:
        """The values of many tokens."""
        if len(tokens) < 2:  # `itemgetter` would return no tuple
            return [self[token] for token in tokens]
        dense, getter = self._dense, itemgetter(*tokens)
        try:
            values: Sequence[Any] = getter(dense)
        except IndexError:
            dense += [None] * (max(tokens) + 1 - len(dense))
            values = getter(dense)
        if all(values):
            return values
        for token, value in zip(tokens, values, strict=True):
            if value is None:
                dense[token] = self._compute(token)
        return list(getter(dense))
