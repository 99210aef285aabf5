"""Labels as a tree of tokens. Each node takes one row of logits, however many labels share it."""

import math
from collections.abc import Collection, Sequence
from itertools import count
from typing import NamedTuple

Tokens = tuple[int, ...]


class Branch(NamedTuple):
    """One engine request: the tokens that follow the prompt, and the candidates of its last few."""

    tokens: Tokens
    candidates: tuple[Tokens, ...]


class LabelTree:
    def __init__(self, labels: Sequence[Tokens], ends: Collection[int]) -> None:
        """A label counts only if one of `ends` follows it."""
        shared = shared_length(min(labels), max(labels))  # equally likely for all, so not scored
        self.lengths = [len(label) for label in labels]
        nodes: list[dict[int, int]] = [{}]  # each leads from a token to the next node
        paths = []
        for label in labels:
            paths.append(path := [0])
            for token in label[shared:]:
                path.append(nodes[path[-1]].setdefault(token, len(nodes)))
                if path[-1] == len(nodes):
                    nodes.append({})
        last_nodes = {path[-1] for path in paths}

        self.branches: list[Branch] = []
        places: dict[int, dict[int, int]] = {}  # of each node's candidates among all the logprobs
        numbers = count()
        # In this order a label comes after those that it starts, and needs no branch of its own.
        for label, path in sorted(zip(labels, paths, strict=True), reverse=True):
            if new := [node for node in path if node not in places]:
                for node in new:
                    tokens = {*nodes[node], *(ends if node in last_nodes else ())}
                    places[node] = dict(zip(sorted(tokens), numbers, strict=False))
                self.branches.append(Branch(label, tuple(tuple(places[node]) for node in new)))
        self._steps = [
            [places[node][token] for node, token in zip(path, label[shared:], strict=False)]
            for label, path in zip(labels, paths, strict=True)
        ]
        self._ends = [[places[path[-1]][end] for end in sorted(ends)] for path in paths]

    def probabilities(self, logprobs: Sequence[float]) -> list[float]:
        """Each label's share, from the logprobs of all the branches' candidates in turn."""
        scores = [
            math.fsum(logprobs[at] for at in steps) + _log_sum([logprobs[at] for at in ends])
            for steps, ends in zip(self._steps, self._ends, strict=True)
        ]
        total = _log_sum(scores)
        return [math.exp(score - total) for score in scores]


def shared_length(first: Tokens, second: Tokens) -> int:
    differences = (
        at for at, pair in enumerate(zip(first, second, strict=False)) if len({*pair}) > 1
    )
    return next(differences, min(len(first), len(second)))


def _log_sum(logs: Sequence[float]) -> float:
    largest = max(logs)
    return largest + math.log(math.fsum(math.exp(log - largest) for log in logs))
