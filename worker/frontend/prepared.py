"""A request that is ready for the engine, with what is needed to write its answer."""

from dataclasses import dataclass

from batchmill.jobs.requests import Request
from batchmill.worker.engine.request import Generation
from batchmill.worker.frontend.tools import ToolUse


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    text: str | None = None  # what `tokens` were made from, if that was a completion's whole text


@dataclass(frozen=True, slots=True)
class Prepared:
    request: Request
    prompts: list[Prompt]
    generations: list[Generation]  # `request.n` for each prompt in turn
    tool_use: ToolUse | None = None
