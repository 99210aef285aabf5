"""Tool calling: which calls a request allows, and how they are returned."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.frontend.processing.replies.calls import Call, Schemas
from batchmill.worker.frontend.processing.replies.syntaxes import BARE, HARMONY, CallSyntax
from batchmill.worker.tokenizing.chat_template import ChatTemplate


@dataclass(frozen=True, slots=True)
class ToolUse:
    mode: str  # auto, required or function
    functions: list[dict[str, Any]]  # those that may be called
    parallel: bool
    syntax: CallSyntax

    @classmethod
    def of(
        cls, request: ChatRequest, template: ChatTemplate, syntax: CallSyntax | None
    ) -> Self | None:
        """Returns None if the output is not to be parsed for calls."""
        mode = request.tool_mode
        if mode == "none":
            return None
        shows_tools = "tools" in template.variables
        if mode == "auto" and not shows_tools:
            raise RequestFailed(
                "unsupported_parameter",
                "This model's chat template does not show it the 'tools'. Force a call with "
                "'tool_choice', or use a model that was trained to call tools.",
                "tools",
            )
        functions = [tool["function"] for tool in request.tools or ()]
        has_header = syntax is HARMONY and request.continue_final_message  # written already
        is_strict = any(function.get("strict") for function in functions)
        if mode == "auto" and is_strict and (syntax is None or has_header):
            reason = "With this model 'strict' tools need a 'tool_choice' that forces a call."
            raise RequestFailed("unsupported_parameter", reason, "tools")
        if mode == "auto" and syntax is None:
            return None
        if has_header and mode != "auto":
            syntax = None
        if request.tool_choice and (named := request.tool_choice.function):
            functions = [function for function in functions if function["name"] == named.name]
        parallel = request.parallel_tool_calls and mode != "function"
        return cls(mode, functions, parallel, syntax or BARE)

    @property
    def is_bare_arguments(self) -> bool:
        """Whether the model writes just the named function's arguments, as JSON."""
        return self.mode == "function" and self.syntax is not HARMONY

    @property
    def schemas(self) -> Schemas:
        return {function["name"]: function.get("parameters") or {} for function in self.functions}


def as_tool_calls(calls: list[Call], salt: str) -> list[dict[str, Any]]:
    """OpenAI's shape. The ids come from `salt`, so that an answer repeats down to them."""
    return [
        {
            "id": "call_" + hashlib.sha256(f"{salt}/{index}/{call}".encode()).hexdigest()[:24],
            "type": "function",
            "function": call._asdict(),
        }
        for index, call in enumerate(calls)
    ]
