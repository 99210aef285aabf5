"""Reasoning and tool calls in each syntax, on scripted logits."""

import json
import random
from functools import cache

import pytest

from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.worker.engine.logprobs import TokenLogprob
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from testkit.asking import HELLO
from testkit.generations import bits
from testkit.replying import DIALECTS, Dialect, Scripted

THINKERS = [name for name, dialect in DIALECTS.items() if dialect.thought]
each_syntax = pytest.mark.parametrize("name", DIALECTS)
each_thinker = pytest.mark.parametrize("name", THINKERS)


def record(required=None, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(properties) if required is None else required}


def with_tool(parameters, **more):
    function = {"name": "tide", "parameters": parameters, **more}
    return HELLO | {"tools": [{"type": "function", "function": function}]}


TIDE = record(port={"type": "string"}, days={"type": "integer"})
TOOLS, STRICT = with_tool(TIDE), with_tool(TIDE, strict=True)
BREST = [("tide", {"port": "Brest", "days": 2})]
SCHEMA = HELLO | {"guided_json": record(sum={"type": "integer"})}
RICH = record(
    ["code", "note"],
    code={"type": "string"},
    exact={"type": "boolean"},
    height={"anyOf": [{"type": "number"}, {"type": "null"}]},
    note={"type": "string"},
    ports={"type": "array", "items": {"type": "string"}},
    skipped={"type": "string"},
    unit={"type": "string", "enum": ["m", "10"]},
    when=record(day={"type": "integer"}),
)
RICH_VALUES = {"code": "42", "height": 1.5, "note": ' é, "a": {b}\n<c> ', "ports": ["a,b", ""]}
RICH_VALUES |= {"unit": "10", "when": {"day": -3}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: Scripted(tmp_path_factory.mktemp(name), DIALECTS[name]))


@pytest.fixture
def model(models, name):
    return models(name)


def calls_in(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def parts(choice):
    return choice["message"].get("reasoning"), choice["message"]["content"]


def reasoning_tokens(answer):
    return answer["usage"]["completion_tokens_details"]["reasoning_tokens"]


def called(*arguments):
    calls = [
        {"id": f"call_{index}", "function": {"name": "tide", "arguments": json.dumps(each)}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def continued(message):
    """The next request, with a reply to each of the message's calls."""
    replies = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"reply {index}"}
        for index, call in enumerate(message.get("tool_calls", ()))
    ]
    return TOOLS | {"messages": [*HELLO["messages"], message, *(replies or HELLO["messages"])]}


def as_written(model, message):
    """What the template makes of the assistant's message, less what starts and ends a turn."""
    body = {"messages": [message], "add_generation_prompt": False}
    turn = model.prompt(body).partition("assistant")[2].removeprefix("\n")
    return turn.removesuffix("<|im_end|>").removesuffix("<|call|>")


@each_thinker
def test_reasoning_is_kept_apart_from_the_answer(model):
    script = model.reply("9+8", "17")
    answer = model.answer(HELLO, script)
    assert parts(answer["choices"][0]) == ("9+8", "17")
    assert 3 <= reasoning_tokens(answer) <= 5  # with a line break on each side
    hidden = model.answer(HELLO | {"include_reasoning": False}, script)
    assert (parts(hidden["choices"][0]), hidden["usage"]) == ((None, "17"), answer["usage"])
    whole = model.says(HELLO | {"separate_reasoning": False}, script)
    assert parts(whole) == (None, model.tokenizer.decode(model.tokenizer.encode(script)))


@each_thinker
def test_a_format_binds_after_the_reasoning(model):
    script = model.reply("Not {1}.", '{"sum": 17}')
    for body in SCHEMA, SCHEMA | TOOLS, HELLO | {"guided_regex": r"(.|\n)*"}:
        choice = model.says(body, script)
        assert (*parts(choice), choice["finish_reason"]) == ("Not {1}.", '{"sum": 17}', "stop")
    for field in {"guided_choice": ["17", "18"]}, {"guided_grammar": 'root ::= "17" | "18"'}:
        assert parts(model.says(HELLO | field, model.reply("Hm", "Say 18"))) == ("Hm", "18")


@each_thinker
@pytest.mark.parametrize("budget", [0, 6])
def test_a_budget_closes_the_reasoning(model, budget):
    body = SCHEMA | {"thinking_token_budget": budget}
    answer = model.answer(body, model.reply("0123456789", '{"sum": 17}'))
    reasoning, content = parts(answer["choices"][0])
    assert (reasoning_tokens(answer), content) == (budget, '{"sum": 17}')
    assert reasoning in (("01234", "012345") if budget else (None,))


@pytest.mark.parametrize("name", ["hermes", "mistral"])
def test_a_spent_budget_is_not_opened_again(model):
    script = model.dialect.thought.format("ab") + model.reply("cd", "17")
    assert parts(model.says(HELLO, script)) == ("ab\n\ncd", "17")
    assert parts(model.says(HELLO | {"thinking_token_budget": 2}, script))[0] in ("a", "ab")


@each_thinker
def test_running_out_of_tokens_while_thinking_is_marked(model):
    choice = model.says(SCHEMA | {"max_tokens": 20}, model.reply("0123456789" * 3, "17"))
    assert (choice["finish_reason"], choice["incomplete_reasoning"]) == ("length", True)
    assert parts(choice)[0].startswith("01234") and parts(choice)[1] is None
    script = model.reply("a", "0123456789")
    late = model.says(HELLO | {"max_tokens": len(model.tokenizer.encode(script)) - 2}, script)
    assert parts(late) == ("a", "01234567") and "incomplete_reasoning" not in late


@each_thinker
def test_stop_strings_search_the_answer_alone(model):
    body = HELLO | {"stop": ["\n", ".", "al"]}
    assert parts(model.says(body, model.reply("A.\nB", "17. Or"))) == ("A.\nB", "17")


@each_thinker
def test_effort_none_leaves_no_reasoning(model, name):
    body = HELLO | {"reasoning_effort": "none"}
    has_switch = "enable_thinking" in model.dialect.template
    script = "17" if has_switch else model.reply("0123", "17")
    assert parts(model.says(body, script)) == (None, "17")
    if has_switch:
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        assert model.prompt(body) == model.prompt(HELLO | off) != model.prompt(HELLO)
        assert model.prompt(HELLO | {"reasoning_effort": "high"}) == model.prompt(HELLO)
        with pytest.raises(RequestFailed, match="contradicts"):
            model.prompt(HELLO | off | {"reasoning_effort": "high"})
    if name == "harmony":
        assert model.prompt(body).startswith("Reasoning: low")
        assert model.prompt(HELLO | {"reasoning_effort": "high"}).startswith("Reasoning: high")


def test_a_format_does_not_drive_a_model_to_think(models):
    body = HELLO | {"guided_choice": ["7"], "max_tokens": 1}
    # The opener is likelier than "7", but the model would rather write "S".
    assert parts(models("hermes").says(body, "So <think>")) == (None, "7")
    off = body | {"chat_template_kwargs": {"enable_thinking": False}}
    assert parts(models("hermes").says(off, "<think>")) == (None, "7")


def test_a_model_that_owes_a_format_cannot_end_while_thinking(models):
    assert parts(models("xml").says(HELLO, "17")) == ("17", None)
    assert models("xml").says(SCHEMA | {"max_tokens": 9}, "17")["incomplete_reasoning"]


def test_only_a_tags_own_token_in_its_own_place_counts(models):
    model = models("hermes")
    encode = model.tokenizer.encode
    spelt = encode("<think>a</th") + encode("ink>b</think>c<think>d")
    assert parts(model.choice(HELLO, spelt)) == ("a</think>b", "c<think>d")
    asking = {"messages": [{"role": "user", "content": "What is <think>"}]}
    assert parts(model.choice(asking, "A tag.")) == (None, "A tag.")
    for begun, expected in ("<think>So", ("a", "b")), ("<think></think>So", (None, "a</think>b")):
        body = {"messages": [{"role": "assistant", "content": begun}]}
        assert (
            parts(model.choice(body | {"continue_final_message": True}, "a</think>b")) == expected
        )


def test_logprobs_of_the_content_start_at_the_answer(models):
    model = models("hermes")
    tokens = model.tokenizer.encode(model.reply("a", "7"))
    scores = [TokenLogprob(-float(place), [], []) for place in range(len(tokens))]
    logprobs = model.choice(HELLO | {"logprobs": True}, tokens, logprobs=scores)["logprobs"]
    assert [(each["token"], each["logprob"]) for each in logprobs["content"]] == [("7", -7)]
    assert "".join(each["token"] for each in logprobs["reasoning"]) == "<think>\na\n</think>\n\n"


@each_syntax
def test_a_call_is_read_whether_it_is_free_strict_or_forced(model):
    script = model.reply("Tides")
    for body in TOOLS, STRICT, TOOLS | {"tool_choice": "required"}, TOOLS | SCHEMA:
        choice = model.says(body, script)
        assert (calls_in(choice), choice["finish_reason"]) == (BREST, "tool_calls")
        assert parts(choice) == ("Tides" if model.dialect.thought else None, None)


@each_syntax
def test_a_named_function_is_called_after_the_reasoning(model, name):
    arguments = json.dumps(BREST[0][1])
    script = model.reply("Tides", None if name == "harmony" else arguments)
    choice = model.says(TOOLS | {"tool_choice": {"function": {"name": "tide"}}}, script)
    assert (calls_in(choice), choice["message"]["content"]) == (BREST, None)


@each_syntax
def test_a_strict_call_cannot_break_its_schema(model):
    schema = record(port={"type": "string", "pattern": "^(Oban|Hull)$"}, days={"const": 3})
    ((_, arguments),) = calls_in(model.says(with_tool(schema, strict=True), model.reply("Hm")))
    assert arguments["days"] == 3 and arguments["port"] in ("Oban", "Hull")


@each_syntax
def test_strict_calls_take_references_or_no_parameters_at_all(model):
    nested = record(at={"$ref": "#/$defs/at"}) | {"$defs": {"at": record(day={"type": "integer"})}}
    for schema, arguments in (nested, {"at": {"day": 3}}), (None, {}), (record([], a={}), {}):
        script = model.dialect.thought.format("Hm") + as_written(model, called(arguments))
        assert calls_in(model.says(with_tool(schema, strict=True), script)) == [("tide", arguments)]


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_line_break_after_a_call_does_not_force_another(model):
    choice = model.says(STRICT, model.reply("Hm") + "\n")
    assert (calls_in(choice), choice["finish_reason"]) == (BREST, "tool_calls")


def test_a_request_may_ask_for_reasoning_alone_or_for_nothing(models):
    stopped = models("xml").says(HELLO | {"stop": "</think>"}, "Hm</think>17")
    assert (*parts(stopped), stopped["finish_reason"]) == ("Hm", None, "stop")
    assert parts(models("xml").choice(HELLO | {"max_tokens": 0}, [], "length")) == (None, "")


@each_syntax
def test_free_text_stays_free_beside_a_strict_tool(model):
    for text in "No <b> need\n{really}", '{"tide": 1}':
        assert parts(model.says(STRICT, model.reply("Hm", text)))[1] == text


@pytest.mark.parametrize("name", [name for name in THINKERS if name != "harmony"])
def test_a_call_drafted_while_thinking_is_not_made(model):
    script = model.reply(model.dialect.call.replace("Brest", "Dover") + " No.")
    for more in {}, {"parallel_tool_calls": False}, {"separate_reasoning": False}, STRICT:
        assert calls_in(model.says(TOOLS | more, script)) == BREST


@each_syntax
def test_calls_survive_a_round_trip_through_the_template(model, name):
    count = 1 if name in ("llama", "harmony") else 2
    script = model.dialect.thought.format("Hm") + as_written(model, called(*[RICH_VALUES] * count))
    for body in with_tool(RICH), with_tool(RICH, strict=True):
        assert calls_in(model.says(body | {"max_tokens": 900}, script)) == count * [
            ("tide", RICH_VALUES)
        ]


def test_xml_values_take_their_types_from_the_schema(models):
    model = models("xml")
    values = {"code": "true", "exact": True, "height": None, "unknown": [1]}
    choice = model.choice(with_tool(RICH), "</think>" + as_written(model, called(values)))
    assert calls_in(choice) == [("tide", values)]


@pytest.mark.parametrize("name", ["xml", "gemma"])
@pytest.mark.parametrize(
    "port",
    [
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"type": ["string", "null"]},
        {"type": ["string", "null"], "enum": ["Brest", "10", None]},
        {"anyOf": [{"$ref": "#/$defs/port"}, {"type": "null"}]},
    ],
)
def test_an_optional_string_is_written_as_the_model_was_taught(model, port):
    ports = {"port": {"type": "string", "enum": ["Brest", "10"]}}
    body = with_tool(record(port=port) | {"$defs": ports}, strict=True)
    for value in "Brest", "10", None:
        written = as_written(model, called({"port": value})).replace("None", "null")
        choice = model.says(body, model.dialect.thought.format("Hm") + written)
        assert calls_in(choice) == [("tide", {"port": value})]


def test_a_string_in_a_json_answer_may_spell_a_call(models):
    model, halves = models("mistral"), ('{"note": "Use [TOOL_', 'CALLS]tide{} so"}')
    tokens = [token for half in halves for token in model.tokenizer.encode(half, False)]
    choice = model.choice(TOOLS | {"response_format": {"type": "json_object"}}, tokens)
    assert (calls_in(choice), parts(choice)[1]) == ([], "".join(halves))


def test_a_named_call_that_never_began_is_marked(models):
    body = TOOLS | {"tool_choice": {"function": {"name": "tide"}}}
    choice = models("hermes").choice(body, "<think>Hm</think>", "length")
    assert choice["incomplete_reasoning"] and "tool_calls" not in choice["message"]


@each_syntax
def test_our_own_answer_is_valid_history(model):
    message = model.says(TOOLS, model.reply("Tides"))["message"]
    assert "Brest" in model.prompt(continued(message | {"content": "One moment."}))
    prompt = model.prompt(continued(called({"port": "Oban"}, {"port": "Hull"})))
    assert all(each in prompt for each in ("Oban", "Hull", "reply 0", "reply 1"))
    assert '"arguments": {"port"' not in prompt or '"arguments"' in model.dialect.call


def test_harmony_pairs_each_earlier_call_with_its_reply(models):
    prompt = models("harmony").prompt(continued(called({"port": "Oban"}, {"port": "Hull"})))
    assert prompt.index("Oban") < prompt.index("reply 0") < prompt.index("Hull")


@each_syntax
def test_cut_off_and_malformed_replies_are_answers_and_valid_history(model, name):
    rng = random.Random(name)
    tokens = model.tokenizer.encode(model.reply("Hm, é"))
    for length in range(len(tokens)):
        choice = model.choice(TOOLS, tokens[:length], "length")
        assert calls_in(choice) in ([], BREST) and choice["finish_reason"] == "length"
        assert "Hm" not in (choice["message"]["content"] or "")
    for _ in range(50):
        broken = list(tokens)
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(broken)), rng.randrange(len(tokens))
            broken[at : at + rng.randint(0, 3)] = tokens[source : source + rng.randint(0, 4)]
        choice = model.choice(TOOLS, broken)
        assert all(isinstance(arguments, dict) for _, arguments in calls_in(choice))
        assert (choice["finish_reason"] == "tool_calls") == bool(calls_in(choice))
        if "Brest" in model.tokenizer.decode(broken) and name != "harmony" and not calls_in(choice):
            assert "Brest" in json.dumps(choice)  # a header of Harmony's is not shown
        model.prepare(continued(choice["message"]))


def test_a_template_that_wants_calls_as_on_the_wire_gets_them(tmp_path):
    template = (
        "{% for m in messages %}{% if m.content is none %}{% for c in m.tool_calls %}"
        "{{ '<call>' + c.function.name + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    model, message = Scripted(tmp_path, Dialect(template, "")), called({"port": "Oban"})
    history = {"messages": continued(message)["messages"]}
    assert model.prompt(history) == 'Hello<call>tide{"port": "Oban"}reply 0'
    message["content"] = "Wait."
    assert 'Wait.\n{"name": "tide", "arguments": {"port": "Oban"}}' in model.prompt(history)


def test_a_response_template_names_the_tags(tmp_path):
    fields = {
        "thinking": {"open": "<muse>", "close": ["</muse>"]},
        "tool_calls": {"open_pattern": r"\s*\[do\]", "close": "[done]", "content": "json"},
        "content": {"close_pattern": "(a+)+$"},
    }
    dialect = DIALECTS["hermes"]._replace(special=("<muse>", "</muse>"))
    model = Scripted(tmp_path, dialect, response_template={"fields": fields})
    call = dialect.call.replace("<tool_call>", "[do]").replace("</tool_call>", "[done]")
    for body in TOOLS, STRICT:
        choice = model.says(body, f"<muse>Hm</muse>Wait.{call}")
        assert (parts(choice), calls_in(choice)) == (("Hm", "Wait."), BREST)


def test_granites_response_tags_are_removed(tmp_path):
    template = "Use <think></think> and <response></response>.{{ messages[0].content }}"
    model = Scripted(tmp_path, Dialect(template, ""))
    assert parts(model.says(HELLO, "<think>Hm</think><response>17</response>")) == ("Hm", "17")


@pytest.mark.parametrize("budget", [None, 1])
def test_granites_response_tag_does_not_reopen_its_reasoning_under_a_format(tmp_path, budget):
    template = "Use <think></think> and <response></response>.{{ messages[0].content }}"
    model, body = Scripted(tmp_path, Dialect(template, "")), {"thinking_token_budget": budget}
    choice = model.says(SCHEMA | body, '<think>H</think><response>{"sum": 17}')
    assert parts(choice) == ("H", '{"sum": 17}')


def test_llama_json_is_a_call_only_if_it_names_a_function(models):
    model = models("llama")
    untagged = model.dialect.call.removeprefix("<|python_tag|>")
    assert calls_in(model.says(TOOLS, f"{untagged}; {untagged}<|eom_id|>More")) == 2 * BREST
    for body in TOOLS, STRICT:
        assert parts(model.says(body, '{"name": "Ada"}')) == (None, '{"name": "Ada"}')


def test_a_line_break_before_the_reasoning_is_no_stop(models):
    model = models("hermes")
    choice = model.says(HELLO | {"stop": "\n"}, "\n" + model.reply("Hm", "17\nOr"))
    assert parts(choice) == ("Hm", "17")


def test_harmony_cannot_go_on_with_a_message_beside_a_strict_tool(models):
    begun = [*HELLO["messages"], {"role": "assistant", "content": "It"}]
    with pytest.raises(RequestFailed, match="'strict' tools need"):
        models("harmony").prompt(STRICT | {"messages": begun, "continue_final_message": True})


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|start_header_id|>", "1 2"), ("2<|start_header_id|> ", "1 "), ("header", None)],
)
def test_a_stop_string_may_spell_a_special_token(models, skips, stop, text):
    script = "1 2<|start_header_id|> 3"
    body = {"prompt": "Count:", "stop": stop, "skip_special_tokens": skips}
    assert models("llama").says(body, script)["text"] == (text or ("1 2 3" if skips else script))


def test_extra_keys_on_a_message_are_ignored_unless_they_matter(plain):
    extras = {"provider_specific_fields": {"a": 1}, "id": "m1", "timestamp": 5, "metadata": {}}
    message = HELLO["messages"][0]
    assert plain.prompt({"messages": [message | extras]}) == plain.prompt(HELLO)
    for key, words in ("prefix", "not supported"), ("contnet", "Did you mean 'content'"):
        with pytest.raises(InvalidRequest, match=words):
            plain.prompt({"messages": [message | {key: True}]})


def test_budgets_and_deferred_grammars_are_batch_invariant(models):
    model = models("hermes")
    bias = {str(model.tokenizer.added_id("<think>")): 8}
    common = HELLO | {"max_tokens": 24, "logprobs": True, "logit_bias": bias}
    bodies = [
        common | {"seed": seed, "thinking_token_budget": seed, "guided_regex": "[a-c]{3}"}
        for seed in range(8)
    ] + [common | {"temperature": 0, "thinking_token_budget": 3}, common]
    requests = list(map(model.engine_request, bodies))
    machine = MachineOptions(device="cpu", kv_cache_mb=4, threads=1)
    engine, _ = start_engine(model.folder, machine, None, None)
    together = engine.generate(requests)
    assert bits(together) == bits([engine.generate([request])[0] for request in requests])
    answers = [
        model.frontend.render(model.prepare(body), [completion])
        for body, completion in zip(bodies[:8], together, strict=False)
    ]
    assert {len(answer["choices"][0]["message"]["content"]) for answer in answers} == {3}
    spent = list(map(reasoning_tokens, answers))
    assert any(spent) and all(tokens <= budget for budget, tokens in enumerate(spent))
