"""From a prompt and its labels to engine requests, which share the prompt through the cache."""

from functools import lru_cache
from typing import NamedTuple

from batchmill.jobs.endpoints.generation import GenerationRequest
from batchmill.jobs.requests.errors import shown
from batchmill.worker.engine.request import EngineRequest, RequestFailed
from batchmill.worker.frontend.processing.labels.boundary import (
    TAIL_TOKENS,
    continuations,
    first_token,
    takes_space,
)
from batchmill.worker.frontend.processing.labels.tree import LabelTree, Tokens
from batchmill.worker.frontend.processing.prompts import Prompt, check_token_ids
from batchmill.worker.tokenizing.tokenizer import Tokenizer


class LabelPlan(NamedTuple):
    prompt: Prompt
    engine_requests: list[EngineRequest]
    tree: LabelTree


class LabelPlanner:
    def __init__(self, tokenizer: Tokenizer, context_length: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._vocab_size = vocab_size
        self._tree = lru_cache(maxsize=32)(self._make_tree)  # a job's prompts tend to end alike

    def plan(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        job: str,
        end_ids: frozenset[int],
        has_space: bool | None,
    ) -> LabelPlan:
        """`has_space` says if a space starts a reply. With None, the labels go on from plain text,
        where a line break ends them too. Raises RequestFailed."""
        assert request.labels is not None
        tokens, stops = prompt.tokens, tuple(request.stop or ())
        tail = tuple(tokens[-TAIL_TOKENS:])
        if has_space is None or not end_ids:
            stops += ("\n", "\n\n")
        if has_space is None:
            has_space = takes_space(self._tokenizer, tail)
        dropped, tree = self._tree(tail, tuple(request.labels), has_space, end_ids, stops)

        needed = max(tree.lengths) - dropped
        if (excess := len(tokens) + needed - self._context_length) > 0:
            if request.truncate_prompt_tokens != -1 or excess >= len(tokens) - dropped:
                reason = (
                    f"The prompt has {len(tokens)} tokens and the longest label needs {needed}, "
                    f"but this model's context holds {self._context_length} tokens in all. "
                    "Shorten the prompt, or set 'truncate_prompt_tokens' to -1."
                )
                raise RequestFailed("context_length_exceeded", reason, request.input_field)
            tokens = tokens[excess:]
        stem = tokens[: len(tokens) - dropped]
        engine_requests = [
            EngineRequest([*stem, *branch.tokens], 0, job=job, candidates=branch.candidates)
            for branch in tree.branches
        ]
        return LabelPlan(Prompt(tokens), engine_requests, tree)

    def _make_tree(
        self,
        tail: Tokens,
        labels: tuple[str, ...],
        has_space: bool,
        end_ids: frozenset[int],
        stops: tuple[str, ...],
    ) -> tuple[int, LabelTree]:
        texts = [" " * (has_space and not label[0].isspace()) + label for label in labels]
        dropped, spelt = continuations(self._tokenizer, tail, texts)
        seen: dict[Tokens, str] = {}
        for label, tokens in zip(labels, spelt, strict=True):
            check_token_ids(tokens, self._vocab_size, "labels")
            if (other := seen.setdefault(tokens, label)) != label:
                reason = (
                    f"'labels' has {shown(other)} and {shown(label)}, which are the same tokens."
                )
                raise RequestFailed("invalid_request", reason, "labels")
            if not end_ids.isdisjoint(tokens[dropped:]):
                reason = f"'labels' has {shown(label)}, which holds a token that ends the reply."
                raise RequestFailed("invalid_request", reason, "labels")
        ends = end_ids.union(*(first_token(self._tokenizer, stop) for stop in stops))
        check_token_ids(ends, self._vocab_size, "stop")
        return dropped, LabelTree(spelt, ends)
