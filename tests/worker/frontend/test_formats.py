"""Grammars and tool calls: what a model may write, and what is made of it."""

import json

import pytest

from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.grammar import Grammars
from testkit.asking import HELLO
from testkit.models import TOKENS

LOGITS, END = 288, 2
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Köln"]}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TOOLS = HELLO | {"tools": [WEATHER, {"type": "function", "function": {"name": "time"}}]}
FORCED = TOOLS | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TIME = '{"name": "time", "arguments": {}}'
BOTH = [("weather", {"city": "Oslo"}), ("time", {})]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def allows(model, body, text):
    """Whether the model may write just `text`, and then stop."""
    constraint = Grammars(model.tokenizer, LOGITS, [END]).start(model.engine_request(body).grammar)
    for token in model.tokenizer.encode(text, False):
        if constraint.finished or not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return constraint.finished or bool(constraint.allowed()[END])


def calls_in(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1, 2],"b":null}', "[1]"),
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', '{"a":  1}'),
        ({"structured_outputs": {"json_object": True}}, "{}", "{\n}"),
        (schema_format(CITY), '{"city": "Köln"}', '{"city": "Bonn"}'),
        (schema_format(CITY | {"x-guidance": {"whitespace_flexible": True}}), OSLO[33:-1], "{ "),
        (schema_format({"const": "// # \u2028\n}"}), '"// # \u2028\\n}"', '""'),
        (schema_format({"type": "integer"}), "12", "1 "),
        ({"guided_regex": ""}, "", "a"),
        ({"guided_json": json.dumps(CITY)}, '{"city":"Oslo"}', "{}"),
        ({"guided_choice": ["no", 'not "so" 😀']}, 'not "so" 😀', "not"),
        ({"guided_choice": ["a\x7f\0"]}, "a\x7f\0", "a"),
        ({"structured_outputs": {"choice": ["no", "not"]}}, "no", "n"),
        ({"guided_regex": r"\d{2}/\d{2}"}, "12/31", "12/3"),
        ({"guided_regex": r"^\d[\w-]é$"}, "1_é", "\u0661_é"),
        ({"guided_regex": r"\w+"}, "a1", "é"),
        ({"structured_outputs": {"regex": "a+"}}, "aaa", "ab"),
        ({"guided_grammar": 'root ::= "a" root "b" | "c"'}, "aacbb", "aacb"),
    ],
)
def test_a_format_allows_its_own_answers_only(plain, fields, good, bad):
    assert allows(plain, HELLO | fields, good)
    assert not allows(plain, HELLO | fields, bad)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_regex": "<tool_call>a*</tool_call>"}, "<tool_call>aa</tool_call>"),
        ({"guided_choice": ["<|im_end|>"]}, "<|im_end|>"),
        ({"guided_grammar": 'root ::= "a</tool_call>"'}, "a</tool_call>"),
        (schema_format({"const": "<tool_call>"}), '"<tool_call>"'),
    ],
)
def test_a_format_may_spell_one_of_the_models_tags(hermes, fields, text):
    grammar = hermes.engine_request(HELLO | fields).grammar
    constraint, rest = Grammars(hermes.tokenizer, LOGITS, [END]).start(grammar), text.encode()
    while rest:
        allowed = constraint.allowed().nonzero().flatten().tolist()
        pieces = {hermes.tokenizer.visible_bytes[token]: token for token in allowed}
        piece = max((piece for piece in pieces if piece and rest.startswith(piece)), key=len)
        constraint.advance(pieces[piece])
        rest = rest.removeprefix(piece)
    assert constraint.finished or constraint.allowed()[END]


def test_a_format_that_nothing_satisfies_says_so(plain):
    with pytest.raises(RequestFailed, match="no text can satisfy it"):
        allows(plain, HELLO | {"guided_grammar": "root ::= root"}, "a")


def test_a_format_binds_a_sentencepiece_model_too(sentencepiece):
    body = HELLO | {"guided_choice": [" the cat"]}
    assert allows(sentencepiece, body, "the cat")
    assert sentencepiece.choice(body, "the cat")["message"]["content"] == " the cat"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (schema_format({"$dynamicRef": "#a", "x-guidance": {"lenient": True}}), "dynamicRef"),
        (schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (schema_format({"$ref": "#/$defs/nothing"}), "nothing"),
        ({"guided_regex": "(a"}, "unclosed"),
        ({"guided_choice": ["a" * 300_000]}, "longer than"),
        ({"guided_grammar": "root ::= ("}, "GBNF"),
    ],
)
def test_a_format_that_cannot_be_enforced_fails(plain, fields, words):
    with pytest.raises(RequestFailed, match=f"cannot be enforced.*{words}") as caught:
        plain.prepare(HELLO | fields)
    assert (caught.value.code, caught.value.param) == ("invalid_request", *fields)


def test_thousands_of_choices_can_be_enforced(plain):
    body = HELLO | {"guided_choice": [f"label {number}" for number in range(5000)]}
    assert allows(plain, body, "label 4999")
    assert not allows(plain, body, "label 5000")


def test_a_long_chain_of_references_does_not_end_the_process(plain):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)}
    with pytest.raises(RequestFailed, match="5000"):
        plain.prepare(HELLO | {"guided_json": {"$ref": "#/$defs/0", "$defs": links}})


def test_a_long_chain_of_references_that_ends_well_is_enforced(plain):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)}
    body = HELLO | {"guided_json": {"$ref": "#/$defs/0", "$defs": links | {"5000": {}}}}
    assert allows(plain, body, "[[1]]")


def test_a_mask_covers_all_logits_and_every_end_id(plain):
    grammars = Grammars(plain.tokenizer, LOGITS, [0, END])
    grammar = plain.engine_request(HELLO | {"guided_regex": "a.*"}).grammar
    first, second = grammars.start(grammar), grammars.start(grammar)
    first.advance(plain.tokenizer.encode("a")[0])
    assert first.allowed().shape == (LOGITS,)
    assert first.allowed()[:3].tolist() == [True, False, True]
    assert not first.allowed()[TOKENS:].any()
    with pytest.raises(RequestFailed):
        second.advance(END)


def test_hermes_calls_are_returned_as_tool_calls(hermes):
    choice = hermes.choice(TOOLS, f"Let me see.\n{tagged(OSLO)}\n{tagged(TIME)}<|im_end|>")
    assert (choice["message"]["content"], calls_in(choice)) == ("Let me see.", BOTH)
    assert choice["finish_reason"] == "tool_calls"
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
    single = hermes.choice(TOOLS | {"parallel_tool_calls": False}, tagged(OSLO) + tagged(TIME))
    assert (single["message"]["content"], calls_in(single)) == (None, BOTH[:1])


def test_a_tag_inside_an_argument_does_not_end_the_call(hermes):
    choice = hermes.choice(TOOLS, tagged(OSLO.replace("Oslo", "</tool_call><tool_call>")))
    assert calls_in(choice) == [("weather", {"city": "</tool_call><tool_call>"})]


@pytest.mark.parametrize(
    "call", ['{"name": "time"', "[1]", '{"name": 1}', '{"name": "\\ud800"}', OSLO[:33] + "NaN}"]
)
def test_what_is_not_a_call_stays_text(hermes, call):
    choice = hermes.choice(TOOLS, tagged(call))
    assert (choice["message"]["content"], choice["finish_reason"]) == (tagged(call), "stop")
    assert "tool_calls" not in choice["message"]


def test_with_tool_choice_none_nothing_is_a_call(hermes):
    choice = hermes.choice(TOOLS | {"tool_choice": "none"}, tagged(OSLO))
    assert choice["message"]["content"] == tagged(OSLO)


def test_a_named_tool_is_forced_on_any_model(plain):
    assert allows(plain, FORCED, '{"city": "Oslo"}')
    assert not allows(plain, FORCED, "{}")
    choice = plain.choice(FORCED, '{"city": "Oslo"}')
    assert (calls_in(choice), choice["finish_reason"]) == (BOTH[:1], "tool_calls")
    assert plain.choice(FORCED, '{"ci', "length")["finish_reason"] == "length"


def test_some_tool_is_forced_on_any_model(plain, hermes):
    body = TOOLS | {"tool_choice": "required"}
    for model, text in (plain, f"{OSLO}\n{TIME}"), (hermes, f"{tagged(OSLO)}\n{tagged(TIME)}"):
        assert allows(model, body, text)
        assert not allows(model, body | {"parallel_tool_calls": False}, text)
        assert not allows(model, body, text.replace("time", "date"))
        assert not allows(model, body, "")
        choice = model.choice(body, text)
        assert (choice["message"]["content"], calls_in(choice)) == (None, BOTH)
        assert calls_in(model.choice(body, text[:-20], "length")) == BOTH[:1]


def test_a_strict_tool_is_optional_but_never_malformed(hermes):
    body = HELLO | {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]}
    assert allows(hermes, body, "No need <b>.")
    assert allows(hermes, body, f"Wait.\n{tagged(OSLO)}\n{tagged(OSLO)}")
    assert not allows(hermes, body, "Wait.\n" + tagged(OSLO.replace("Oslo", "Bonn")))


def test_with_tools_and_a_format_the_model_chooses_between_them(hermes):
    body = TOOLS | schema_format(CITY)
    assert allows(hermes, body, tagged(TIME))
    assert allows(hermes, body, '{"city": "Oslo"}')
    assert not allows(hermes, body, "Oslo")
