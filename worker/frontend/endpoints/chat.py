"""/v1/chat/completions."""

from datetime import date
from functools import cache, partial
from typing import Any

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.endpoints.generation import MAX_ANSWER_TOKENS, MAX_LOGPROBS
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.request import Completion
from batchmill.worker.frontend.endpoints.base import Draft, Prepared, ServedModel
from batchmill.worker.frontend.endpoints.generation import GenerationHandler, Output
from batchmill.worker.frontend.processing.conversation import ChatRenderer, spaces_replies
from batchmill.worker.frontend.processing.prompts import Prompt
from batchmill.worker.frontend.processing.replies.parser import Reply, ReplyParser
from batchmill.worker.frontend.processing.replies.reasoning import ReasoningPlanner, start_of_answer
from batchmill.worker.frontend.processing.replies.syntaxes import syntax_of
from batchmill.worker.frontend.processing.replies.tools import ToolUse, as_tool_calls


class ChatHandler(GenerationHandler[ChatRequest]):
    url = ChatRequest.url
    object_name = "chat.completion"

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._renderer = ChatRenderer(model.folder, model.tokenizer)
        self._syntax_of = cache(partial(syntax_of, tokenizer=model.tokenizer))
        self._spaces_replies = cache(spaces_replies)
        self._reasoning = ReasoningPlanner(model.tokenizer)

    def draft(self, request: ChatRequest, seed: int, today: date, job: str) -> Draft:
        template = self._renderer.template_for(request)
        syntax = self._syntax_of(template.source)
        tools = ToolUse.of(request, template, syntax.calls)
        text = self._renderer.render(request, today)
        has_headers = bool(syntax.reasoning and syntax.reasoning.header)
        reply = ReplyParser(
            syntax.reasoning,
            tools,
            is_formatted=request.answer_format is not None,
            needs_header=has_headers and not request.continue_final_message,
        )
        if request.labels:
            text += start_of_answer(request, syntax.reasoning, text)
            has_space = None
            if not request.continue_final_message:
                has_space = self._spaces_replies(template) and not text[-1:].isspace()
            return self._draft_labels(request, text, job, reply, has_space)
        finish = partial(self._finish, request, seed, job, reply, text)
        return self._draft(request, [text], request.prompt_logprobs, finish)

    def tells_dates_apart(self, request: ChatRequest, one: date, other: date) -> bool:
        """A template may read the clock for only some chats, as Granite's does."""
        if not self._renderer.template_for(request).reads_clock:
            return False
        return self._renderer.render(request, one) != self._renderer.render(request, other)

    def _finish(
        self,
        request: ChatRequest,
        seed: int,
        job: str,
        reply: ReplyParser,
        text: str,
        prompts: list[Prompt],
    ) -> Prepared[ChatRequest]:
        tokens = prompts[0].tokens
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
            reply=reply,
            reasoning=self._reasoning.rules(request, reply.reasoning, text),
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
        request, engine_request = prepared.request, output.engine_request
        reasoning, content, calls = self._reply(prepared, output)
        finish_reason, tracker = output.finish_reason, output.reasoning
        is_incomplete = False
        if tracker and finish_reason == "length" and request.separate_reasoning:
            has_begun = tracker.has_thought or tracker.is_opening
            is_incomplete = has_begun and not (content or calls)
        content = None if is_incomplete else content

        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if reasoning and request.include_reasoning:
            message["reasoning"] = reasoning
        if calls:
            salt = f"{engine_request.sampling.seed}/{hash(tuple(engine_request.prompt))}"
            message["tool_calls"] = as_tool_calls(calls, salt)
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        logprobs = None if engine_request.logprobs is None else self._scores(request, output)
        choice = {"message": message, "logprobs": logprobs, "finish_reason": finish_reason}
        return choice | ({"incomplete_reasoning": True} if is_incomplete else {})

    def _label_choice(self, label: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": label, "refusal": None}}

    def _reply(self, prepared: Prepared[ChatRequest], output: Output) -> Reply:
        request, parser, tracker = prepared.request, prepared.reply, output.reasoning
        assert parser is not None
        reply = parser.parse(output.kept, tracker)
        if tracker and not request.separate_reasoning:
            tokens = output.completion.tokens
            written = output.kept[: tracker.answer_start] if reply.calls else output.kept
            hidden = self._tokenizer.special_ids if request.skip_special_tokens else ()
            shown = (piece for t, piece in zip(tokens, written, strict=False) if t not in hidden)
            text = b"".join(shown).decode(errors="replace")
            content = (text + (reply.content or "")).strip() or None if reply.calls else text
            reply = Reply("", content, reply.calls)
        is_padded = self._tokenizer.pads_start and not request.continue_final_message
        if reply.content and is_padded and output.engine_request.grammar is None:
            return reply._replace(content=reply.content.removeprefix(" "))
        return reply

    def _scores(self, request: ChatRequest, output: Output) -> dict[str, object]:
        """`content` starts at the answer's first token, which is the one that classifiers read."""
        tokens, scores = output.completion.tokens, output.completion.logprobs or TokenLogprobs()
        tracker = output.reasoning
        if not (tracker and tracker.answer_start and request.separate_reasoning):
            return self._logprobs.for_chat(tokens, scores)
        start = len(tokens) if tracker.is_thinking else tracker.answer_start
        logprobs = self._logprobs.for_chat(tokens[start:], scores[start:])
        if request.include_reasoning:
            logprobs["reasoning"] = self._logprobs.for_chat(tokens[:start], scores[:start])[
                "content"
            ]
        return logprobs
