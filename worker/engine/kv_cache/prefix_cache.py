"""The prompts whose keys and values are cached, as a tree with one block a node.

A new prompt shares the full blocks that it matches, and copies the block in which it parts ways,
so each distinct token is computed once. Prompt logprobs are kept with their tokens.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.kv_cache.block_pool import BlockPool
from batchmill.worker.engine.logprobs import TokenLogprobs

Tokens = bytes  # packed, which is quick to cut and to compare
TOKEN_BYTES = 4
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES

_tokens_of = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None" = None
    tokens: Tokens = b""  # fewer than a block at a prompt's end
    block: int = -1  # a root has none
    logprobs: TokenLogprobs | None = None  # in a scored tree; a prompt's first token has none
    children: "list[Node]" = field(default_factory=list)  # sorted by their tokens
    is_evicted: bool = False


class Match(NamedTuple):
    """The first `length` tokens of a prompt are in `path`; its last node may match in part."""

    root: Node
    path: list[Node]
    length: int

    def parent_at(self, position: int) -> Node:
        """The node of the last whole block before a position."""
        return self.path[position // BLOCK_TOKENS - 1] if position >= BLOCK_TOKENS else self.root


class PrefixCache:
    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks, on_evict=lambda block: self.evict(self._nodes[block]))
        self._roots: dict[Hashable, Node] = {}  # a tree for each way of scoring
        self._nodes: dict[int, Node] = {}
        self.on_evict: list[Callable[[Node], None]] = []  # for those who keep more with a node

    def match(self, prompt: Tokens, scoring: Hashable) -> Match:
        if scoring not in self._roots:
            self._roots[scoring] = Node()
        root = node = self._roots[scoring]
        path: list[Node] = []
        for start in range(0, len(prompt), BLOCK_BYTES):
            tokens = prompt[start : start + BLOCK_BYTES]
            children = node.children
            place = bisect_left(children, tokens, key=_tokens_of)
            if place == len(children) or children[place].tokens != tokens:
                # In sorted order, the child that starts most like them is one of their neighbours.
                shared, nearest = 0, []
                for child in children[max(place - 1, 0) : place + 1]:
                    if (count := shared_tokens(tokens, child.tokens)) > shared:
                        shared, nearest = count, [child]
                return Match(root, path + nearest, start // TOKEN_BYTES + shared)
            node = children[place]
            path.append(node)
        return Match(root, path, len(prompt) // TOKEN_BYTES)

    def add(self, parent: Node, tokens: Tokens, block: int, logprobs: TokenLogprobs | None) -> Node:
        """The node for these tokens: a new one on `block`, or the one that came first."""
        children = parent.children
        place = bisect_left(children, tokens, key=_tokens_of) if children else 0
        if place < len(children) and children[place].tokens == tokens:
            return children[place]
        node = self._nodes[block] = Node(parent, tokens, block, logprobs)
        children.insert(place, node)
        self.pool.mark_cached(block)
        return node

    def clear(self) -> None:
        for node in [*self._nodes.values(), *self._roots.values()]:
            self.evict(node)

    def evict(self, node: Node) -> None:
        """Drop a node and all that follows from it. Their holders keep the blocks.

        A root stays, with its children, and loses only what others keep with it.
        """
        if node.is_evicted:
            return
        if node.parent is None:
            self._notify(node)
            return
        siblings = node.parent.children
        del siblings[bisect_left(siblings, node.tokens, key=_tokens_of)]
        pending = [node]
        while pending:
            node = pending.pop()
            node.is_evicted = True
            del self._nodes[node.block]
            self.pool.unmark_cached(node.block)
            pending += node.children
            node.children.clear()
            self._notify(node)

    def _notify(self, node: Node) -> None:
        for listener in self.on_evict:
            listener(node)


def shared_tokens(first: Tokens, second: Tokens) -> int:
    """How many tokens the two have in common at their start."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - difference.bit_length()) // (8 * TOKEN_BYTES)
