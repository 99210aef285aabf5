"""What chat and completions share: sampling, stopping, size limits, `choices` and `usage`."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, ClassVar, NamedTuple, TypeVar

from batchmill.jobs.endpoints.generation import MAX_ANSWER_TOKENS, MAX_LOGPROBS, GenerationRequest
from batchmill.worker.engine.request import (
    Completion,
    EngineRequest,
    Mirostat,
    ReasoningRules,
    RequestFailed,
    SamplingParams,
)
from batchmill.worker.engine.sampling.reasoning import ReasoningTracker
from batchmill.worker.engine.sampling.stop_strings import StopStrings
from batchmill.worker.frontend.endpoints.base import Draft, EndpointHandler, Prepared, ServedModel
from batchmill.worker.frontend.processing.grammars import grammar_for
from batchmill.worker.frontend.processing.labels.planner import LabelPlanner
from batchmill.worker.frontend.processing.logprobs import LogprobWriter
from batchmill.worker.frontend.processing.prompts import (
    Prompt,
    PromptEncoder,
    Tokenized,
    check_token_ids,
)
from batchmill.worker.frontend.processing.replies.parser import ReplyParser
from batchmill.worker.frontend.processing.sampling_defaults import SamplingDefaults
from batchmill.worker.frontend.processing.schemas.answers import check_choice, check_schemas

_USUAL_TOKENS = 1024  # an answer with no limit seldom fills the context

RequestT = TypeVar("RequestT", bound=GenerationRequest)


class Output(NamedTuple):
    """One choice, detokenized."""

    engine_request: EngineRequest
    completion: Completion
    prompt: Prompt
    text: str
    pieces: list[bytes]  # what each token adds to the text, before a stop string cuts it
    finish_reason: str
    kept: list[bytes]  # the pieces after that cut
    reasoning: ReasoningTracker | None


class GenerationHandler(EndpointHandler[RequestT]):
    object_name: ClassVar[str]

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        _, config, tokenizer = model
        self._vocab_size = config.vocab_size
        self._context_length = config.context_length
        self._end_ids = frozenset(
            end for end in tokenizer.end_ids(config.eos_token_ids) if end < config.vocab_size
        )
        self._prompts = PromptEncoder(tokenizer, config.context_length, config.vocab_size)
        self._labels = LabelPlanner(tokenizer, config.context_length, config.vocab_size)
        self._logprobs = LogprobWriter(tokenizer)
        self._defaults = SamplingDefaults(model.folder)

    def prepare(self, request: RequestT, seed: int, today: date, job: str) -> Prepared[RequestT]:
        return self.draft(request, seed, today, job).finish({})

    @abstractmethod
    def draft(self, request: RequestT, seed: int, today: date, job: str) -> Draft: ...

    def render(self, prepared: Prepared[RequestT], completions: list[Completion]) -> dict[str, Any]:
        if prepared.labels:
            return self._render_labels(prepared, completions)
        choices, reasoning_tokens = [], 0
        for index, completion in enumerate(completions):
            output = self._detokenize(prepared, index, completion)
            reasoning_tokens += output.reasoning.spent if output.reasoning else 0
            choice = self._choice(prepared, output)
            check_choice(prepared.request, choice, output.text)
            if prepared.request.return_token_ids:
                choice["token_ids"] = completion.tokens
            choices.append({"index": index, **choice})
        usage = _usage(prepared.prompts, completions, prepared.request.n)
        if prepared.reply:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return {"object": self.object_name, "choices": choices, "usage": usage}

    def notice(self, request: RequestT) -> str | None:
        return None if request.labels else self._defaults.notice(request)

    def explain(self, prepared: Prepared[RequestT], failure: RequestFailed) -> RequestFailed:
        """The engine blames any grammar on `response_format`; name the field that it came from."""
        if failure.param != "response_format":
            return failure
        answer = prepared.request.answer_format
        tools = prepared.reply.tools if prepared.reply else None
        param = answer.param if answer and (tools is None or tools.mode == "auto") else "tools"
        return RequestFailed(failure.code, failure.message, param)

    @abstractmethod
    def _choice(self, prepared: Prepared[RequestT], output: Output) -> dict[str, Any]:
        """One of the answer's `choices`, less its `index` and `token_ids`."""

    @abstractmethod
    def _label_choice(self, label: str) -> dict[str, Any]:
        """The field in which a choice has its text."""

    def _draft_labels(
        self,
        request: RequestT,
        given: str | list[int],
        job: str,
        reply: ReplyParser | None = None,
        has_space: bool | None = None,
    ) -> Draft:
        def finish(tokenized: Tokenized) -> Prepared[RequestT]:
            # The labels decide how much room the answer needs.
            unlimited = request.model_copy(update={"max_completion_tokens": 0})
            prompt = self._prompts.encode(unlimited, given, tokenized)
            end_ids = self._stop_token_ids(request, reply)
            plan = self._labels.plan(request, prompt, job, end_ids, has_space)
            return Prepared(request, [plan.prompt], plan.engine_requests, reply, labels=plan.tree)

        return Draft(finish, self._prompts.texts(request, [given]), len(request.labels or ()))

    def _render_labels(
        self, prepared: Prepared[RequestT], completions: list[Completion]
    ) -> dict[str, Any]:
        labels, tree = prepared.request.labels, prepared.labels
        assert labels and tree
        logprobs = [each for part in completions for each in part.candidate_logprobs or ()]
        shares = tree.probabilities(logprobs)
        best = shares.index(max(shares))
        choice = {"index": 0, **self._label_choice(labels[best])}
        choice |= {"logprobs": None, "finish_reason": "stop"}
        choice["label_probabilities"] = dict(zip(labels, shares, strict=True))
        prompt_tokens = len(prepared.prompts[0].tokens)
        cached_tokens = min(prompt_tokens, *(part.cached_tokens for part in completions))
        usage = _counted(prompt_tokens, tree.lengths[best], cached_tokens)
        if prepared.reply:
            usage["completion_tokens_details"] = {"reasoning_tokens": 0}
        return {"object": self.object_name, "choices": [choice], "usage": usage}

    def _draft(
        self,
        request: RequestT,
        prompts: Sequence[str | list[int]],
        prompt_logprobs: int | None,
        finish: Callable[[list[Prompt]], Prepared[RequestT]],
    ) -> Draft:
        def encode_and_finish(tokenized: Tokenized) -> Prepared[RequestT]:
            return finish([self._prompts.encode(request, given, tokenized) for given in prompts])

        limit = _usual_tokens(request) or request.token_limit
        logprobs = request.logprobs_per_token * (self._context_length if limit is None else limit)
        if prompt_logprobs is not None:  # a character seldom makes more than a token
            logprobs += max(map(len, prompts)) * (1 + prompt_logprobs)
        texts = self._prompts.texts(request, prompts)
        return Draft(encode_and_finish, texts, request.n * len(prompts), logprobs)

    def _prepare_choices(
        self,
        request: RequestT,
        prompts: list[Prompt],
        seed: int,
        job: str,
        *,
        default_max_tokens: int,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
        returns_prompts: bool = False,
        reply: ReplyParser | None = None,
        reasoning: ReasoningRules | None = None,
    ) -> Prepared[RequestT]:
        """Make `n` engine requests for each prompt in turn."""
        check_schemas(request)
        seed = seed if request.uses_job_seed else 0  # the ids of calls and items derive from it
        sampling = self._sampling(self._defaults.applied_to(request), seed)
        stop_token_ids = self._stop_token_ids(request, reply)
        grammar = grammar_for(request.answer_format, reply, self._tokenizer)
        engine_requests = [
            EngineRequest(
                prompt=prompt.tokens,
                max_tokens=self._prompts.max_tokens(request, prompt, default_max_tokens),
                # With a seed of its own, a prompt gets the same answers in a list as alone.
                sampling=_reseeded(sampling, index if request.seed is None else 0, choice),
                min_tokens=request.min_tokens,
                stop_token_ids=stop_token_ids,
                stop_strings=tuple(request.stop or ()),
                grammar=grammar,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                ranks_prompt=request.prompt_logprobs is not None,
                job=job,
                reasoning=reasoning,
            )
            for index, prompt in enumerate(prompts)
            for choice in range(request.n)
        ]
        _check_answer_size(request, engine_requests, returns_prompts)
        return Prepared(request, prompts, engine_requests, reply, _usual_tokens(request))

    def _detokenize(
        self, prepared: Prepared[RequestT], index: int, completion: Completion
    ) -> Output:
        request, engine_request = prepared.request, prepared.engine_requests[index]
        tokenizer, tokens = self._tokenizer, completion.tokens
        tags = set(map(tokenizer.added_id, prepared.reply.tags if prepared.reply else ()))
        table = tokenizer.visible_bytes if request.skip_special_tokens else tokenizer.token_bytes
        pieces = list(table.take(tokens))
        if tags and not tags.isdisjoint(tokens):
            pieces = [(tokenizer.token_bytes if t in tags else table)[t] for t in tokens]
        finish_reason: str = completion.finish_reason
        has_stop_token = bool(tokens) and tokens[-1] in engine_request.stop_token_ids
        reasoning, start = None, 0  # stop strings are sought from this token on
        if rules := engine_request.reasoning:
            reasoning = ReasoningTracker(tokenizer, rules)
            reasoning.replay(tokens[:-1] if has_stop_token else tokens)
            start = 0 if rules.is_searched else reasoning.answer_start

        kept, keeps_stop = pieces, request.include_stop_str_in_output
        if has_stop_token:
            if not keeps_stop:
                pieces[-1] = b""
        elif engine_request.stop_strings and len(tokens) > engine_request.min_tokens:
            # The engine stops at the first match, so any match ends in the last token.
            stops = StopStrings(tokenizer, engine_request)
            if cut := stops.cut(tokens[start:], pieces[start:], keeps_stop):
                kept, finish_reason = pieces[:start] + cut, "stop"
        text = b"".join(kept).decode(errors="replace")
        prompt = prepared.prompts[index // request.n]
        return Output(
            engine_request, completion, prompt, text, pieces, finish_reason, kept, reasoning
        )

    def _sampling(self, request: GenerationRequest, seed: int) -> SamplingParams:
        bias = request.logit_bias or {}
        check_token_ids(bias, self._vocab_size, "logit_bias")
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

    def _stop_token_ids(
        self, request: GenerationRequest, reply: ReplyParser | None
    ) -> frozenset[int]:
        asked = list(request.stop_token_ids or ())
        check_token_ids(asked, self._vocab_size, "stop_token_ids")
        tokenizer, stops = self._tokenizer, request.stop or ()
        asked += tokenizer.special_ids.intersection(map(tokenizer.added_id, stops))
        ends = [] if reply is None or request.ignore_eos else list(reply.enders)
        if reply and reply.reasoning and reply.reasoning.closer in stops:
            ends.append(reply.reasoning.closer)  # the one stop string that reasoning heeds
        asked += [token for token in map(tokenizer.added_id, ends) if token is not None]
        known = frozenset(token for token in asked if token < self._vocab_size)
        return known if request.ignore_eos else self._end_ids | known


def _usual_tokens(request: GenerationRequest) -> int | None:
    is_open_ended = request.token_limit is None and not request.ignore_eos
    return max(request.min_tokens, _USUAL_TOKENS) if is_open_ended else None


def _reseeded(sampling: SamplingParams, prompt: int, choice: int) -> SamplingParams:
    """A choice's own seed. It is hashed, so that seed 1's second choice is not seed 2's first."""
    if prompt == choice == 0:
        return sampling
    digest = hashlib.blake2b(f"{sampling.seed}/{prompt}/{choice}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest))


def _check_answer_size(
    request: GenerationRequest, engine_requests: list[EngineRequest], returns_prompts: bool
) -> None:
    logprobs = sum(each.count_logprobs(each.max_tokens) for each in engine_requests)
    if logprobs > MAX_LOGPROBS:
        param, reason = request.logprobs_field, request.too_many_logprobs(logprobs)
        of_prompts = sum(each.count_logprobs(0) for each in engine_requests)
        if request.prompt_logprobs is not None and 2 * of_prompts > logprobs:
            param, reason = "prompt_logprobs", request.too_many_prompt_logprobs(logprobs)
        raise RequestFailed("invalid_request", f"'{param}' {reason}", param)
    tokens = sum(each.max_tokens for each in engine_requests)
    if returns_prompts:
        tokens += sum(len(each.prompt) for each in engine_requests)
    if tokens > MAX_ANSWER_TOKENS:
        raise RequestFailed(
            "invalid_request",
            f"The answer's choices could hold {tokens:,} tokens, and one line may have "
            f"{MAX_ANSWER_TOKENS:,}. Lower 'n' or 'max_tokens', or spread the prompts over lines.",
            "n",
        )


def _usage(prompts: list[Prompt], completions: list[Completion], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
    completion_tokens = sum(len(completion.tokens) for completion in completions)
    cached_tokens = sum(
        min(completion.cached_tokens for completion in completions[first : first + n])
        for first in range(0, len(completions), n)
    )
    return _counted(prompt_tokens, completion_tokens, cached_tokens)


def _counted(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
