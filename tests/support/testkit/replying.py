"""A small model of each reply syntax, whose logits follow a script."""

import json
from typing import NamedTuple

import torch
from tokenizers import AddedToken, Tokenizer

from batchmill.kernels.ops.sampler import ReferenceSampler
from batchmill.worker.engine.request import Completion
from batchmill.worker.engine.sampling.grammar import Grammars
from batchmill.worker.engine.sampling.logits_processors import LogitsEditor
from batchmill.worker.engine.sampling.reasoning import ReasoningTracker
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.sampling.stop_strings import StopStrings
from testkit.asking import Puppet, as_openai
from testkit.models import tiny_model

LOGITS, END = 288, 2


class Dialect(NamedTuple):
    """`thought` and `answer` are forms of a reply's parts; `call` is what the real model writes
    for `tide(port="Brest", days=2)`."""

    template: str
    call: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    thought: str = ""
    answer: str = "{}"


def _chat(assistant, prompt="", tool="{{ m.content }}", prelude=""):
    """A template whose turns differ only in the assistant's and the tool's."""
    return (
        prelude + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}" + assistant
        + "{% elif m.role == 'tool' %}" + tool + "{% else %}{{ m.content }}{% endif %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}" + prompt
        + "{% endif %}"
    )  # fmt: skip


def _calls(each, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + each
        + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"
    )  # fmt: skip


_THINK = "<think>\n{}\n</think>\n\n"
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<b>")
_SWITCH = "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
_ARGUMENTS = '{"port": "Brest", "days": 2}'
_OBJECT = f'{{"name": "tide", "arguments": {_ARGUMENTS}}}'
_HERMES_CALL = f"<tool_call>\n{_OBJECT}\n</tool_call>"
_HERMES = "{{ m.content }}" + _calls("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\\n")
_XML = "{{ m.content }}" + _calls(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>"
    "\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>",
    "\\n",
)
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call only') }}{% endif %}"
_SHORT_ID = "{% if ID | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}"
_NOT_EMPTY = "{% if not (m.content or m.tool_calls) %}{{ raise_exception('Empty') }}{% endif %}"
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "Reasoning: {{ reasoning_effort | default('medium') }}{{ tools | tojson }}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

DIALECTS = {
    "hermes": Dialect(_chat(_HERMES, _SWITCH), _HERMES_CALL, added=_TAGS, thought=_THINK),
    "hermes-as-text": Dialect(_chat(_HERMES, _SWITCH), _HERMES_CALL, thought=_THINK),
    "xml": Dialect(
        _chat(_XML, "{{ '<think>\\n' }}"),
        "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        added=_TAGS,
        thought=_THINK.removeprefix("<think>\n"),
    ),
    "llama": Dialect(
        _chat(
            _ONE_CALL
            + "{{ m.content }}"
            + _calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        ),
        f'<|python_tag|>{{"name": "tide", "parameters": {_ARGUMENTS}}}',
        special=("<|python_tag|>", "<|eom_id|>", "<|start_header_id|>"),
    ),
    "mistral-list": Dialect(
        _chat(
            "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS]["
            + _calls(
                _SHORT_ID.replace("ID", "c.id") + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}',
                ", ",
            )
            + "]{% endif %}",
            tool=_SHORT_ID.replace("ID", "m.tool_call_id") + "{{ m.content }}",
        ),
        f"[TOOL_CALLS] [{_OBJECT}]",
        special=("[TOOL_CALLS]", "[THINK]", "[/THINK]"),
        thought="[THINK]{}[/THINK]",
    ),
    "mistral": Dialect(
        _chat(
            _NOT_EMPTY
            + "{{ m.content }}"
            + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
        ),
        f"[TOOL_CALLS]tide[ARGS]{_ARGUMENTS}",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        thought="[THINK]{}[/THINK]",
    ),
    "gemma": Dialect(
        _chat(
            _calls("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")
            + "{{ m.content }}",
            "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
            prelude=_GEMMA_VALUE,
        ),
        '<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>',
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Dialect(
        _HARMONY,
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_ARGUMENTS}",
        special=tuple(
            f"<|{name}|>" for name in ("start", "channel", "message", "end", "call", "constrain")
        ),
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
}


def with_dialect(folder, dialect, **settings):
    (folder / "chat_template.jinja").write_text(dialect.template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(dialect.special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in dialect.added])
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


class Scripted(Puppet):
    """Goes through the engine's own masks and stops. If they turn it from its script, it takes up
    the script wherever that fits its last tokens best."""

    def __init__(self, folder, dialect, **settings):
        tiny_model(folder, max_position_embeddings=4096)
        super().__init__(with_dialect(folder, dialect, **settings))
        self.folder, self.dialect = folder, dialect
        self._grammars = Grammars(self.tokenizer, LOGITS, [END])
        self._editor = LogitsEditor(ReferenceSampler(LOGITS), LOGITS, torch.device("cpu"))

    def reply(self, thought, answer=None):
        """The script of a thought, and then an answer or else the call."""
        rest = self.dialect.call if answer is None else self.dialect.answer.format(answer)
        return self.dialect.thought.format(thought) + rest

    def answer(self, body, script):
        prepared = self.prepare({"max_tokens": 400} | body)
        (request,) = prepared.engine_requests
        state = SamplingState(
            request,
            StopStrings(self.tokenizer, request) if request.stop_strings else None,
            self._grammars.start(request.grammar) if request.grammar else None,
            ReasoningTracker(self.tokenizer, request.reasoning) if request.reasoning else None,
        )
        wanted = torch.tensor([*self.tokenizer.encode(script, False), END])
        matched = torch.zeros(len(wanted))  # how many tokens before each place fit the output
        matched[0] = 1
        tokens, reason = [], None
        while reason is None:
            logits = torch.zeros(LOGITS).scatter_reduce(0, wanted, 1 + matched, "amax")[None]
            self._editor.edit_logits(logits, [state])
            assert state.failure is None
            tokens.append(int(logits.argmax()))
            if tokens[-1] in request.stop_token_ids or state.accept(tokens[-1], 0.0):
                reason = "stop"
            elif len(tokens) == request.max_tokens:
                reason = "length"
            matched = torch.cat([torch.zeros(1), ((matched + 1) * (wanted == tokens[-1]))[:-1]])
        return as_openai(self.frontend.render(prepared, [Completion(tokens, reason)]))

    def says(self, body, script):
        return self.answer(body, script)["choices"][0]
