"""Prompts as token ids that the model knows, and that fit its context."""

from collections.abc import Collection

from batchmill.jobs.requests import ChatRequest, Request
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.frontend.long_texts import shortened, start_of_last
from batchmill.worker.frontend.prepared import Prompt
from batchmill.worker.frontend.sizes import longest_choice
from batchmill.worker.tokenizing.tokenizer import Tokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat may run to the end of the context
_PLAUSIBLE_TOKEN_LENGTH = 32
_ALWAYS_TOKENIZED = 1 << 16  # characters
_LONG_TOKEN_LENGTH = 8  # few texts have so many characters a token
_SPARE_TOKENS = 64  # that a truncated prompt has before the ones that are kept


def check_token_ids(ids: Collection[int], size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        stray = next(token for token in ids if not 0 <= token < size)
        reason = f"'{param}' holds the token id {stray}; this model's are 0 to {size - 1}."
        raise RequestFailed("invalid_request", reason, param)


def _prompt_param(request: Request) -> str:
    return "messages" if isinstance(request, ChatRequest) else "prompt"


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context: int, logits: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._logits = logits

    def fit(self, request: Request, given: str | list[int]) -> Prompt:
        """Tokenize, and truncate from the left if the request asks for that."""
        param = _prompt_param(request)
        if isinstance(given, str):
            text = self._worth_tokenizing(request, given)
            prompt = Prompt(self._tokenizer.encode(text, request.add_special_tokens), text)
        else:
            prompt = Prompt(given)
        if not prompt.tokens:
            reason = f"'{param}' is empty, and this model has no start token; give it some text."
            raise RequestFailed("invalid_request", reason, param)
        check_token_ids(prompt.tokens, self._logits, param)
        keep = self._tokens_to_keep(request)
        return Prompt(prompt.tokens[-keep:]) if keep and len(prompt.tokens) > keep else prompt

    def room(self, request: Request, prompt_tokens: int) -> int:
        """The most tokens to generate after a prompt."""
        left = self._context - prompt_tokens
        if (needed := self._least_output(request)) > left:
            raise self._too_long(request, f"{prompt_tokens} tokens", needed)
        if request.token_limit is not None:
            return request.token_limit
        if isinstance(request, ChatRequest):
            return min(left, max(longest_choice(request), request.min_tokens))
        return min(max(_COMPLETION_TOKENS, request.min_tokens), left)

    def _least_output(self, request: Request) -> int:
        return max(request.min_tokens, 1) if request.token_limit is None else request.token_limit

    def _tokens_to_keep(self, request: Request) -> int | None:
        if request.truncate_prompt_tokens == -1:
            return max(self._context - self._least_output(request), 1)
        return request.truncate_prompt_tokens

    def _worth_tokenizing(self, request: Request, text: str) -> str:
        """Megabytes take seconds to tokenize, and hundreds of megabytes of memory."""
        keep, size = self._tokens_to_keep(request), f"{len(text)} characters"
        if len(text) > self._context * _PLAUSIBLE_TOKEN_LENGTH:
            most = 2 * self._context * self._tokenizer.longest_token  # a normalizer may drop some
            if len(text) > most and not keep:
                raise self._too_long(request, size, self._least_output(request))
            text = text[-most:]
        wanted = min(keep or self._context, self._context)
        if len(text) <= max(wanted * _LONG_TOKEN_LENGTH, _ALWAYS_TOKENIZED):
            return text
        start = start_of_last(self._tokenizer, text, wanted + _SPARE_TOKENS)
        if start is None:
            return text
        if wanted != keep:
            raise self._too_long(request, size, self._least_output(request))
        return shortened(text, start)

    def _too_long(self, request: Request, size: str, output_tokens: int) -> RequestFailed:
        return RequestFailed(
            "context_length_exceeded",
            f"The prompt has {size} and the answer needs room for {output_tokens}, but this "
            f"model's context holds {self._context} tokens in all. Shorten the prompt, lower "
            "'max_tokens', or set 'truncate_prompt_tokens'.",
            _prompt_param(request),
        )
