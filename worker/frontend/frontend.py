"""One model's way in and out. It needs the model's small files, and no weights."""

import hashlib
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchmill.jobs.requests import ChatRequest, Request
from batchmill.worker.engine.request import (
    Completion,
    EngineRequest,
    Mirostat,
    RequestFailed,
    SamplingParams,
)
from batchmill.worker.frontend.bodies import BodyWriter
from batchmill.worker.frontend.conversation import Conversations
from batchmill.worker.frontend.formats import grammar_for
from batchmill.worker.frontend.prepared import Prepared, Prompt
from batchmill.worker.frontend.prompts import Prompts, check_token_ids
from batchmill.worker.frontend.sizes import check_answer_size
from batchmill.worker.frontend.tools import ToolUse
from batchmill.worker.tokenizing.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from batchmill.worker.models.config import ModelConfig


class Frontend:
    def __init__(self, folder: Path, config: "ModelConfig") -> None:
        """Raises ModelError, or ModelUnavailable if a file cannot be read."""
        self._tokenizer = tokenizer = load_tokenizer(folder)
        self._logits = config.vocab_size
        self._end_ids = frozenset(
            end for end in tokenizer.end_ids(config.eos_token_ids) if end < config.vocab_size
        )
        self._conversations = Conversations(folder, tokenizer)
        self._prompts = Prompts(tokenizer, config.context_length, config.vocab_size)
        self._bodies = BodyWriter(tokenizer)

    def prepare(self, request: Request, seed: int, today: date, job: str = "") -> Prepared:
        """`seed` serves if the request has none. Raises RequestFailed."""
        if isinstance(request, ChatRequest):
            template = self._conversations.template_for(request)
            tool_use = ToolUse.of(request, template, self._tokenizer)
            text = self._conversations.render(request, today)
            prompts = [Prompt(self._prompts.fit(request, text).tokens)]
            logprobs, prompt_logprobs = request.top_logprobs if request.logprobs else None, None
        else:
            tool_use = None
            prompts = [self._prompts.fit(request, given) for given in request.prompts]
            logprobs, prompt_logprobs = request.logprobs, request.logprobs if request.echo else None

        sampling = self._sampling(request, seed)
        stop_token_ids = self._stop_token_ids(request)
        grammar = grammar_for(request.answer_format, tool_use)
        engine_requests = [
            EngineRequest(
                prompt=prompt.tokens,
                max_tokens=self._prompts.room(request, len(prompt.tokens)),
                # With a seed of its own, a prompt gets the same answers in a list as alone.
                sampling=_reseeded(sampling, index if request.seed is None else 0, choice),
                min_tokens=request.min_tokens,
                stop_token_ids=stop_token_ids,
                stop_strings=tuple(request.stop or ()),
                grammar=grammar,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                job=job,
            )
            for index, prompt in enumerate(prompts)
            for choice in range(request.n)
        ]
        check_answer_size(request, engine_requests)
        return Prepared(request, prompts, engine_requests, tool_use)

    def render(self, prepared: Prepared, completions: list[Completion]) -> dict[str, Any]:
        """The OpenAI body, less `id`, `created`, `model` and `system_fingerprint`."""
        return self._bodies.write(prepared, completions)

    @staticmethod
    def explain(prepared: Prepared, failure: RequestFailed) -> RequestFailed:
        """The engine blames any grammar on `response_format`; name the field that it came from."""
        if failure.param != "response_format":
            return failure
        answer, tools = prepared.request.answer_format, prepared.tool_use
        param = answer.param if answer and (tools is None or tools.mode == "auto") else "tools"
        return RequestFailed(failure.code, failure.message, param)

    def _sampling(self, request: Request, seed: int) -> SamplingParams:
        bias = request.logit_bias or {}
        check_token_ids(bias, self._logits, "logit_bias")
        if any(token >= self._tokenizer.size and boost > 0 for token, boost in bias.items()):
            reason = f"'logit_bias' favours padding: ids from {self._tokenizer.size} have no text."
            raise RequestFailed("invalid_request", reason, "logit_bias")
        mirostat = Mirostat(request.mirostat_tau, request.mirostat_eta)
        return SamplingParams(
            logit_bias=bias,
            repetition_penalty=request.repetition_penalty,
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            temperature=request.temperature,
            min_p=request.min_p,
            top_k=max(request.top_k, 0),
            top_p=request.top_p,
            mirostat=mirostat if request.uses_mirostat else None,
            seed=seed if request.seed is None else request.seed,
        )

    def _stop_token_ids(self, request: Request) -> frozenset[int]:
        asked = list(request.stop_token_ids or ())
        check_token_ids(asked, self._logits, "stop_token_ids")
        if not request.skip_special_tokens:  # the engine sees no text in them, but this user does
            named = map(self._tokenizer.added_id, request.stop or ())
            asked += self._tokenizer.special_ids.intersection(named)
        return frozenset(asked) if request.ignore_eos else self._end_ids.union(asked)


def _reseeded(sampling: SamplingParams, prompt: int, choice: int) -> SamplingParams:
    """A choice's own seed. Hashed, lest seed 1's second choice be seed 2's first."""
    if prompt == choice == 0:
        return sampling
    digest = hashlib.blake2b(f"{sampling.seed}/{prompt}/{choice}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest))
