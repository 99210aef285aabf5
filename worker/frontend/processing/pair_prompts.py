"""The prompt in which a decoder is given a query and a document to score."""

from collections.abc import Callable
from datetime import date
from pathlib import Path

from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelError
from batchmill.worker.models.pooling import Pooling
from batchmill.worker.tokenizing.chat_template import ChatTemplates, TemplateRefused
from batchmill.worker.tokenizing.tokenizer import Tokenizer

QWEN_FAMILY = "qwen3"
# From Qwen3-Reranker's model card. The first checkpoints carry an ordinary chat template instead.
_QWEN_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_MARKS = "\x01query\x01", "\x01document\x01"
_ANY_DAY = date(2000, 1, 1)


class Template:
    """A model's chat template, given each text as a message, as sentence-transformers does."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, pooling: Pooling) -> None:
        self._templates = ChatTemplates(folder, tokenizer)
        self._variables = {"add_generation_prompt": False, **(pooling.template_variables or {})}

    def render(self, prompt: str, today: date, **texts: str) -> str | None:
        """`texts` are by role. None if the model has no template."""
        roles = {"system": prompt, **texts} if prompt else texts
        messages = [{"role": role, "content": text} for role, text in roles.items()]
        try:
            template = self._templates.choose(tools=False)
            return template.render(messages, today, self._variables) if template else None
        except TemplateRefused as error:
            reason = f"The model's chat template fails on this text: {error}"
            raise RequestFailed("invalid_request", reason) from None
        except ModelError as error:
            raise RequestFailed("invalid_request", str(error), "model") from None


def around_text(render: Callable[[str], str | None]) -> tuple[str, str]:
    """What a prompt has before and after the text that `render` is given."""
    before, _, after = (render(_MARKS[1]) or "").rpartition(_MARKS[1])
    return before, after


class PairPrompts:
    def __init__(self, template: Template | None, tokenizer: Tokenizer) -> None:
        """Without a template, the prompt is Qwen3-Reranker's."""
        self._template = template
        _, ending = around_text(lambda mark: self.render("", "", mark, _ANY_DAY))
        self.ending = tokenizer.encode(ending, False)

    @staticmethod
    def find(
        folder: Path, family: str, tokenizer: Tokenizer, pooling: Pooling
    ) -> "PairPrompts | None":
        """None for a model that takes a pair as its tokenizer joins it. Raises RequestFailed."""
        template, sample = Template(folder, tokenizer, pooling), None
        if pooling.template_variables is not None:
            try:
                sample = template.render("", _ANY_DAY, query=_MARKS[0], document=_MARKS[1])
            except RequestFailed:
                sample = ""
        if sample and all(mark in sample for mark in _MARKS):
            return PairPrompts(template, tokenizer)
        if sample is None and not pooling.answer_tokens:
            return None
        if family == QWEN_FAMILY:
            return PairPrompts(None, tokenizer)
        if sample is None:
            return None
        reason = "This model's chat template does not show messages of the roles 'query' and "
        raise RequestFailed("invalid_request", reason + "'document', so it cannot score.", "model")

    def opening(self, instruction: str, query: str, today: date) -> str:
        """What comes before the document."""
        return around_text(lambda mark: self.render(instruction, query, mark, today))[0]

    def render(self, instruction: str, query: str, document: str, today: date) -> str:
        if query.startswith(_QWEN_START):  # the user wrote the prompt, as older vLLMs require
            return query + document
        if self._template:
            return self._template.render(instruction, today, query=query, document=document) or ""
        task = f"<Instruct>: {instruction or _QWEN_INSTRUCTION}"
        return f"{_QWEN_START}{task}\n<Query>: {query}\n<Document>: {document}{_QWEN_END}"
