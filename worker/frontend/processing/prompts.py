"""Prompts as token ids that the model knows, and that fit its context."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from batchmill.jobs.endpoints.generation import GenerationRequest
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.frontend.processing.long_texts import shortened, start_of_last
from batchmill.worker.tokenizing.encoder import Text
from batchmill.worker.tokenizing.tokenizer import Tokenizer

_PLAUSIBLE_TOKEN_LENGTH = 32
_ALWAYS_TOKENIZED = 1 << 16  # characters
_LONG_TOKEN_LENGTH = 8  # few texts have so many characters a token
_SPARE_TOKENS = 64  # that a truncated prompt has before the ones that are kept

Tokenized = Mapping[Text, list[int]]  # texts that were tokenized ahead, in a batch


def check_token_ids(ids: Collection[int], size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        stray = next(token for token in ids if not 0 <= token < size)
        reason = f"'{param}' holds the token id {stray}; this model's are 0 to {size - 1}."
        raise RequestFailed("invalid_request", reason, param)


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None  # what `tokens` were made from, if that was a completion's whole text


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, context_length: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._vocab_size = vocab_size

    def texts(self, request: GenerationRequest, prompts: Iterable[str | list[int]]) -> list[Text]:
        """The prompts that may be tokenized ahead. A huge one may be cut or refused unread."""
        texts = [Text(p, request.add_special_tokens) for p in prompts if isinstance(p, str)]
        return texts if sum(len(text) for text, _ in texts) <= _ALWAYS_TOKENIZED else []

    def encode(
        self, request: GenerationRequest, given: str | list[int], tokenized: Tokenized
    ) -> Prompt:
        """Tokenize, and truncate from the left if the request asks for that."""
        param = request.input_field
        if isinstance(given, str):
            text = Text(self._trim_huge(request, given), request.add_special_tokens)
            prompt = Prompt(tokenized.get(text) or self._tokenizer.encode(*text), text.text)
        else:
            prompt = Prompt(given)
        if not prompt.tokens:
            reason = f"'{param}' is empty, and this model has no start token; give it some text."
            raise RequestFailed("invalid_request", reason, param)
        if prompt.text is None or self._tokenizer.size > self._vocab_size:
            check_token_ids(prompt.tokens, self._vocab_size, param)
        keep = self._tokens_to_keep(request)
        return Prompt(prompt.tokens[-keep:]) if keep and len(prompt.tokens) > keep else prompt

    def max_tokens(self, request: GenerationRequest, prompt: Prompt, default: int) -> int:
        """The most tokens to generate. `default` serves if the request states no limit."""
        left = self._context_length - len(prompt.tokens)
        if (needed := self._min_output(request)) > left:
            raise self._too_long(request, f"{len(prompt.tokens)} tokens", needed)
        if request.token_limit is not None:
            return request.token_limit
        return min(max(default, request.min_tokens), left)

    def _min_output(self, request: GenerationRequest) -> int:
        return max(request.min_tokens, 1) if request.token_limit is None else request.token_limit

    def _tokens_to_keep(self, request: GenerationRequest) -> int | None:
        if request.truncate_prompt_tokens == -1:
            return max(self._context_length - self._min_output(request), 1)
        return request.truncate_prompt_tokens

    def _trim_huge(self, request: GenerationRequest, text: str) -> str:
        """Refuse or cut a huge text first: to tokenize it would take seconds, and much memory."""
        keep, size = self._tokens_to_keep(request), f"{len(text)} characters"
        if len(text) > self._context_length * _PLAUSIBLE_TOKEN_LENGTH:
            # The bound is doubled because a normalizer may drop characters.
            most = 2 * self._context_length * self._tokenizer.longest_token
            if len(text) > most and not keep:
                raise self._too_long(request, size, self._min_output(request))
            text = text[-most:]
        wanted = min(keep or self._context_length, self._context_length)
        if len(text) <= max(wanted * _LONG_TOKEN_LENGTH, _ALWAYS_TOKENIZED):
            return text
        start = start_of_last(self._tokenizer, text, wanted + _SPARE_TOKENS)
        if start is None:
            return text
        if wanted != keep:
            raise self._too_long(request, size, self._min_output(request))
        return shortened(text, start)

    def _too_long(self, request: GenerationRequest, size: str, output_tokens: int) -> RequestFailed:
        return RequestFailed(
            "context_length_exceeded",
            f"The prompt has {size} and the answer needs room for {output_tokens}, but this "
            f"model's context holds {self._context_length} tokens in all. Shorten the prompt, "
            "lower 'max_tokens', or set 'truncate_prompt_tokens'.",
            request.input_field,
        )
