"""/v1/chat/completions."""

from datetime import date
from typing import Any

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.endpoints.generation import MAX_ANSWER_TOKENS, MAX_LOGPROBS
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.request import Completion
from batchmill.worker.frontend.endpoints.base import Prepared, ServedModel
from batchmill.worker.frontend.endpoints.generation import GenerationHandler, Output
from batchmill.worker.frontend.processing.conversation import ChatRenderer
from batchmill.worker.frontend.processing.prompts import Prompt
from batchmill.worker.frontend.processing.tools import ToolUse, as_tool_calls


class ChatHandler(GenerationHandler[ChatRequest]):
    url = ChatRequest.url
    object_name = "chat.completion"

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._renderer = ChatRenderer(model.folder, model.tokenizer)

    def prepare(
        self, request: ChatRequest, seed: int, today: date, job: str
    ) -> Prepared[ChatRequest]:
        tool_use = ToolUse.of(request, self._renderer.template_for(request), self._tokenizer)
        tokens = self._prompts.encode(request, self._renderer.render(request, today)).tokens
        # A chat that states no limit runs until its answer would be too large to record.
        width, room = request.logprobs_per_token, MAX_LOGPROBS
        if request.prompt_logprobs is not None:
            room -= request.n * len(tokens) * (1 + request.prompt_logprobs)
        return self._prepare_choices(
            request,
            [Prompt(tokens)],
            seed,
            job,
            default_max_tokens=max((room // width if width else MAX_ANSWER_TOKENS) // request.n, 1),
            logprobs=request.top_logprobs if request.logprobs else None,
            prompt_logprobs=request.prompt_logprobs,
            tool_use=tool_use,
        )

    def render(
        self, prepared: Prepared[ChatRequest], completions: list[Completion]
    ) -> dict[str, Any]:
        body = super().render(prepared, completions)
        if prepared.request.return_token_ids:
            body["prompt_token_ids"] = prepared.prompts[0].tokens
        if (width := prepared.request.prompt_logprobs) is not None:
            tokens, scores = prepared.prompts[0].tokens, completions[0].prompt_logprobs
            body["prompt_logprobs"] = self._logprobs.for_prompt(tokens, scores, width)
        return body

    def _choice(self, prepared: Prepared[ChatRequest], output: Output) -> dict[str, Any]:
        engine_request, completion, _, text, _, finish_reason = output
        continues = prepared.request.continue_final_message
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
            scores = completion.logprobs or TokenLogprobs()
            logprobs = self._logprobs.for_chat(completion.tokens, scores)
        return {"message": message, "logprobs": logprobs, "finish_reason": finish_reason}
