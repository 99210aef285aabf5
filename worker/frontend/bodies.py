"""The engine's tokens as the body of an OpenAI response, for orjson to write."""

from typing import Any, NamedTuple

from batchmill.jobs.requests import ChatRequest, CompletionRequest
from batchmill.worker.engine.logprobs import TokenScores
from batchmill.worker.engine.request import Completion, EngineRequest
from batchmill.worker.engine.sampling.stop_strings import find_stop
from batchmill.worker.frontend.logprobs import LogprobWriter, text_offsets
from batchmill.worker.frontend.prepared import Prepared, Prompt
from batchmill.worker.frontend.tools import as_tool_calls
from batchmill.worker.tokenizing.tokenizer import Tokenizer


class _Output(NamedTuple):
    text: str
    pieces: list[bytes]  # what each token adds to the text, before a stop string cuts it
    finish_reason: str


class BodyWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._logprobs = LogprobWriter(tokenizer)

    def write(self, prepared: Prepared, completions: list[Completion]) -> dict[str, Any]:
        request = prepared.request
        choices = []
        for index, pair in enumerate(zip(prepared.engine_requests, completions, strict=True)):
            engine_request, completion = pair
            output = self._output(prepared, engine_request, completion)
            if isinstance(request, ChatRequest):
                choice = self._chat_choice(prepared, engine_request, completion, output)
            else:
                prompt = prepared.prompts[index // request.n]
                choice = self._text_choice(request, prompt, completion, output)
            if request.return_token_ids:
                choice["token_ids"] = completion.tokens
            choices.append({"index": index, **choice})

        is_chat = isinstance(request, ChatRequest)
        body: dict[str, Any] = {
            "object": "chat.completion" if is_chat else "text_completion",
            "choices": choices,
            "usage": _usage(prepared, completions),
        }
        if is_chat and request.return_token_ids:
            body["prompt_token_ids"] = prepared.prompts[0].tokens
        return body

    def _output(
        self, prepared: Prepared, engine_request: EngineRequest, completion: Completion
    ) -> _Output:
        request, tokenizer, tokens = prepared.request, self._tokenizer, completion.tokens
        tags = prepared.tool_use.tags.values() if prepared.tool_use else ()
        table = tokenizer.visible_bytes if request.skip_special_tokens else tokenizer.token_bytes
        pieces = [(tokenizer.token_bytes if t in tags else table)[t] for t in tokens]
        finish_reason: str = completion.finish_reason
        cut = 0  # bytes to leave off the end

        if tokens and tokens[-1] in engine_request.stop_token_ids:
            if not request.include_stop_str_in_output:
                pieces[-1] = b""
        elif engine_request.stop_strings and len(tokens) > engine_request.min_tokens:
            # The engine stops at the first match, so any match ends in the last token.
            seen = b"".join(map(tokenizer.visible_bytes.__getitem__, tokens))
            stops = [stop.encode() for stop in engine_request.stop_strings]
            if match := find_stop(seen, len(tokenizer.visible_bytes[tokens[-1]]), stops):
                cut = len(seen) - match[request.include_stop_str_in_output]
                finish_reason = "stop"
        text = b"".join(pieces)
        return _Output(text[: len(text) - cut].decode(errors="replace"), pieces, finish_reason)

    def _chat_choice(
        self,
        prepared: Prepared,
        engine_request: EngineRequest,
        completion: Completion,
        output: _Output,
    ) -> dict[str, Any]:
        text, _, finish_reason = output
        request = prepared.request
        continues = isinstance(request, ChatRequest) and request.continue_final_message
        if self._tokenizer.pads_start and not continues and engine_request.grammar is None:
            text = text.removeprefix(" ")

        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if prepared.tool_use:
            message["content"], calls = prepared.tool_use.split(text)
            if calls:
                salt = f"{engine_request.sampling.seed}/{hash(tuple(engine_request.prompt))}"
                message["tool_calls"] = as_tool_calls(calls, salt)
                finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        logprobs = None
        if engine_request.logprobs is not None:
            scores = completion.scores or TokenScores()
            logprobs = self._logprobs.for_chat(completion.tokens, scores)
        return {"message": message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _text_choice(
        self, request: CompletionRequest, prompt: Prompt, completion: Completion, output: _Output
    ) -> dict[str, Any]:
        echo = prompt.text if request.echo else ""
        if echo is None:
            echo = self._tokenizer.decode(prompt.tokens, skip_special_tokens=False)
        text = echo + output.text

        logprobs = None
        if request.logprobs is not None:
            tokens, scores = completion.tokens, completion.scores or TokenScores()
            offsets = [min(len(echo) + at, len(text)) for at in text_offsets(output.pieces)[:-1]]
            if request.echo:
                tokens = prompt.tokens + tokens
                scores = (completion.prompt_scores or TokenScores()) + scores
                offsets = self._echo_offsets(prompt.tokens, len(echo)) + offsets
            logprobs = self._logprobs.for_completion(tokens, scores, offsets)

        choice = {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
        return choice | ({"prompt_token_ids": prompt.tokens} if request.return_token_ids else {})

    def _echo_offsets(self, tokens: list[int], length: int) -> list[int]:
        """Counted back from the end, since a tokenizer may put a BOS and a space in front."""
        offsets = text_offsets(list(map(self._tokenizer.token_bytes.__getitem__, tokens)))
        added = offsets.pop() - length
        return [0, *[max(at - added, 0) for at in offsets[1:]]] if added else offsets


def _usage(prepared: Prepared, completions: list[Completion]) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    n = prepared.request.n
    prompt_tokens = sum(len(prompt.tokens) for prompt in prepared.prompts)
    completion_tokens = sum(len(completion.tokens) for completion in completions)
    cached_tokens = sum(
        min(completion.cached_tokens for completion in completions[first : first + n])
        for first in range(0, len(completions), n)
    )
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
