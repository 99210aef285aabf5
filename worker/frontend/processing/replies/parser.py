"""The reply parser: from a choice's tokens to its reasoning, its content and its calls."""

from dataclasses import dataclass
from typing import NamedTuple

from batchmill.worker.engine.sampling.reasoning import ReasoningTracker
from batchmill.worker.frontend.processing.replies.calls import Call, skip_space
from batchmill.worker.frontend.processing.replies.harmony import read_messages
from batchmill.worker.frontend.processing.replies.syntaxes import (
    HARMONY,
    HARMONY_REASONING,
    ReasoningSyntax,
)
from batchmill.worker.frontend.processing.replies.tools import ToolUse


class Reply(NamedTuple):
    reasoning: str
    content: str | None
    calls: list[Call]


@dataclass(frozen=True, slots=True)
class ReplyParser:
    """Reads the replies to one request."""

    reasoning: ReasoningSyntax | None
    tools: ToolUse | None
    is_formatted: bool  # a format binds the answer, so each of its characters counts
    needs_header: bool  # whether the model must yet say whom it addresses

    @property
    def is_harmony(self) -> bool:
        return self.reasoning is HARMONY_REASONING

    @property
    def tags(self) -> tuple[str, ...]:
        """The tokens that `parse` must see, even if they are special."""
        return HARMONY.tags if self.is_harmony else self.tools.syntax.tags if self.tools else ()

    @property
    def enders(self) -> tuple[str, ...]:
        return HARMONY.enders if self.is_harmony else self.tools.syntax.enders if self.tools else ()

    def parse(self, pieces: list[bytes], tracker: ReasoningTracker | None) -> Reply:
        """`pieces` has each token's text, and `tracker` has followed the tokens."""
        thoughts = [tracker.text] if tracker else []
        if tracker and tracker.is_thinking:
            return Reply(tracker.text, None, [])
        answer = b"".join(pieces[tracker.answer_start :] if tracker else pieces)
        is_free = not self.is_formatted and not (self.tools and self.tools.mode != "auto")
        if tracker and tracker.has_thought and is_free:
            text = self._unwrapped((tracker.spill + answer).decode(errors="replace").lstrip())
        else:
            text = answer.decode(errors="replace")

        tools = self.tools
        words: list[str] = []
        calls: list[Call] = []
        if tools and tools.is_bare_arguments:
            if text.strip() or not (tracker and tracker.has_thought):
                calls = [Call(tools.functions[0]["name"], text.strip())]
        elif self.is_harmony and not (tools and tools.syntax.layout == "bare"):
            later_thoughts, words, calls = read_messages(text, wants_calls=tools is not None)
            thoughts += later_thoughts
            words = ["\n\n".join(words)]
            text = words[0]
        elif tools and not self._is_formatted_answer(text, tools):
            words, calls = _split(text, tools)
        reasoning = "\n\n".join(filter(None, map(str.strip, thoughts)))
        if not (tools and calls):
            return Reply(reasoning, text, [])
        content = "".join(words).strip() or None
        return Reply(reasoning, content, calls if tools.parallel else calls[:1])

    def _is_formatted_answer(self, text: str, tools: ToolUse) -> bool:
        """Beside a format, a call starts the reply. A string in the JSON may spell one."""
        if not self.is_formatted or tools.mode != "auto" or tools.syntax.layout == "llama":
            return False
        return not text.lstrip().startswith(tools.syntax.opener)

    def _unwrapped(self, text: str) -> str:
        opener, closer = self.reasoning.wrapper if self.reasoning else ("", "")
        if opener and text.startswith(opener):
            return text.removeprefix(opener).rstrip().removesuffix(closer).strip()
        return text


def _split(text: str, tools: ToolUse) -> tuple[list[str], list[Call]]:
    """The texts between the calls, and the calls. What is not a whole call stays text."""
    syntax, schemas = tools.syntax, tools.schemas
    words: list[str] = []
    calls: list[Call] = []
    position = 0
    if syntax.layout in ("bare", "llama"):
        calls, position = _untagged_calls(text, 0, tools)
    searched = position
    while syntax.opener and (start := text.find(syntax.opener, searched)) >= 0:
        searched = start + len(syntax.opener)
        try:
            found, end = syntax.read(text, searched, schemas)
        except (ValueError, RecursionError):
            continue
        if syntax.layout == "llama":
            more, end = _untagged_calls(text, end, tools)
            found += more
        if text.startswith(syntax.closer, after := skip_space(text, end)):
            end = after + len(syntax.closer)
        words.append(text[position:start])
        calls += found
        position = searched = end
    return [*words, text[position:]], calls


def _untagged_calls(text: str, position: int, tools: ToolUse) -> tuple[list[Call], int]:
    """With no tag before it, an object is a call only if it names one of the functions."""
    calls: list[Call] = []
    schemas = tools.schemas
    while True:
        start = skip_space(text, position)
        try:
            found, end = tools.syntax.read(text, start + text.startswith(";", start), schemas)
        except (ValueError, RecursionError):
            return calls, position
        if any(call.name not in schemas for call in found):
            return calls, position
        calls += found
        position = end
