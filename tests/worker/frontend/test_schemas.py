"""Schemas as pydantic and zod write them. pydantic's own models are the oracle."""

import datetime
import json
import time
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import UUID4, Base64Bytes, BaseModel, Field, IPvAnyAddress, create_model

from batchmill.jobs import JobOptions
from batchmill.jobs.inputs import GoodLine
from batchmill.jobs.inputs.defaults import Defaults
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.grammar import Grammars
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.entrypoints.validate import count_tokens
from batchmill.worker.frontend.processing.schemas import checking
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel
from testkit.asking import HELLO, TODAY, ask
from testkit.models import tiny_model
from testkit.reading import check

LOGITS, END = 288, 2
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SET = {"type": "array", "items": INTEGER, "uniqueItems": True}
BOXED_SET = {"type": "object", "properties": {"v": SET}, "required": ["v"]}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
VERSION_4 = "9f1c2d3e-0a1b-4c2d-8e3f-0123456789ab"


class Size(Enum):
    SMALL = "s"
    MEDIUM = "m"
    LARGE = "l"


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Pair(BaseModel, extra="forbid"):
    kind: Literal["pair"] = "pair"
    left: "Tree"


class Negation(BaseModel, extra="forbid"):
    kind: Literal["not"] = "not"
    left: "Tree"


Tree = Annotated[Leaf | Pair | Negation, Field(discriminator="kind")]
Digit = Annotated[int, Field(ge=0, le=3)]
# What pydantic 2.12 writes for a Decimal.
Price = Annotated[
    Decimal,
    Field(json_schema_extra={"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}),
]
# Each type, a value that the grammar must allow, and one that it must rule out.
EXACT = {
    "keys of an enum": (dict[Size, Digit], {"s": 1, "l": 2}, {"x": 1}),
    "keys of a format": (dict[UUID, Digit], {VERSION_4: 1}, {"a": 1}),
    "short keys": (dict[Annotated[str, Field(max_length=2)], Digit], {"ab": 1}, {"abc": 1}),
    "set of an enum": (set[Size], ["l", "s", "m"], ["s", "m", "s"]),
    "uuid4": (UUID4, VERSION_4, VERSION_4.replace("-4", "-1")),
    "base64": (Base64Bytes, "aGk=", "aGk"),
    "address": (IPvAnyAddress, "::1", "1.2.3"),
    "fraction": (Fraction, "1/3", "1/0"),
    "path": (Path, "/a", 1),
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], -9 * 10**18, 2**63),
    "large int": (Annotated[int, Field(ge=2**62)], 2**62 + 1, 5),
    "tagged union": (Tree, {"kind": "not", "left": {"kind": "leaf"}}, {}),
    "decimal": (Price, "-.5", "-."),
}
CHECKED = {
    "set of numbers": Annotated[set[Digit], Field(min_length=2, max_length=3)],
    "days as keys": dict[datetime.date, Digit],
    "float32": Annotated[float, Field(ge=-3.4e38, le=3.4e38)],
}


def model_of(annotation):
    return create_model("Answer", __config__={"extra": "forbid"}, v=(annotation, ...))


def formatted(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture(scope="module")
def allows(plain):
    grammars = Grammars(plain.tokenizer, LOGITS, [END])

    def allows(body, value):
        constraint = grammars.start(plain.engine_request(body).grammar)
        for token in plain.tokenizer.encode(json.dumps(value), False):
            if constraint.finished or not constraint.allowed()[token]:
                return False
            constraint.advance(token)
        return constraint.finished or bool(constraint.allowed()[END])

    return allows


def content(model, body, value):
    return json.loads(model.choice(body, json.dumps(value))["message"]["content"])


@pytest.mark.parametrize("name", EXACT)
def test_the_grammar_agrees_with_pydantic(plain, allows, name):
    annotation, good, bad = EXACT[name]
    model, good, bad = model_of(annotation), {"v": good}, {"v": bad}
    body = formatted(model.model_json_schema())
    model.model_validate_json(json.dumps(good))
    assert (allows(body, good), allows(body, bad)) == (True, False)
    assert content(plain, body, good) == good


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": "b"}),
        ({"propertyNames": {"enum": ["a", "b"]}, "required": ["b"]}, {"b": 1}, {"a": 1}),
        ({"propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        ({"properties": {"never": {"not": {}}}}, {"a": 1}, {"never": 1}),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z]|x)\w{2,4}$"}, "a1B", "a1b"),
        ({"pattern": r"^(?!\.)(?!.*@)[a-z.@]+$"}, "a.b", ".ab"),
        ({"pattern": r"^(?!\.)(?!.*@)[a-z.@]+$"}, "a", "a@"),
        ({"items": [{"format": "emoji"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"oneOf": [INTEGER, SET, {"items": {"$ref": "#/oneOf/0"}, "type": "array"}]}, 1, ["a"]),
    ],
)
def test_what_zod_and_others_write_is_enforced(plain, allows, schema, good, bad):
    body = formatted({"$schema": DRAFT_7, **schema})
    assert (allows(body, good), allows(body, bad)) == (True, False)
    assert content(plain, body, good) == good


@pytest.mark.parametrize(
    ("schema", "good", "bad", "words"),
    [
        (BOXED_SET, {"v": [1, 2]}, {"v": [1, 1]}, r"'uniqueItems' at \$\.v"),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, 7, "'oneOf'"),
        ({"not": {"const": 1}}, 2, 1, "'not'"),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, "'uneval"),
        ({"pattern": r"^(?!.*\.\.)[a-z.]+$"}, "a.b", "a..b", "'pattern'"),
        ({"pattern": r"^(\w)\1\b"}, "aa", "ab", "'pattern'"),
        ({"pattern": r"^(?:a|(?=.{3}$)[\w-.]+$)"}, "b-c", "b-cd", "'pattern'"),
        ({"type": "number", "maximum": 1e30}, 1e29, 1e31, "'maximum'"),
        ({"multipleOf": 1e-12}, 0.07, 1e-13, "'multipleOf'"),
        ({"format": "date"}, "2024-02-29", "2023-02-29", "'format'"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "'dependentRequired'"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, {}, {"a": 1, "b": 1}, "'maxP"),
        (
            {
                "patternProperties": {"^a": INTEGER, "z$": {"minimum": 5}},
                "additionalProperties": False,
            },
            {"a": 1, "az": 5},
            {"az": 1},
            r"'minimum' at \$\.az",
        ),
    ],
)
def test_what_no_grammar_holds_is_checked_afterwards(plain, allows, schema, good, bad, words):
    body = formatted(schema)
    assert allows(body, good)
    assert content(plain, body, good) == good
    with pytest.raises(RequestFailed, match=words) as caught:
        content(plain, body, bad)
    assert (caught.value.code, caught.value.param) == ("schema_mismatch", "response_format")


def test_every_spelling_and_every_bound_call_is_checked(plain, hermes):
    function = {"name": "f", "parameters": BOXED_SET}
    tools = HELLO | {"tools": [{"type": "function", "function": function}]}
    strict = HELLO | {"tools": [{"type": "function", "function": function | {"strict": True}}]}
    call = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    for model, body, text, param in [
        (plain, {"prompt": "a", "echo": True, "guided_json": BOXED_SET}, "%s", "guided_json"),
        (plain, HELLO | {"structured_outputs": {"json": BOXED_SET}}, "%s", "structured_outputs"),
        (plain, tools | {"tool_choice": {"function": {"name": "f"}}}, "%s", "tools"),
        (hermes, tools | {"tool_choice": "required"}, call, "tools"),
        (hermes, strict, call, "tools"),
    ]:
        assert model.choice(body, text % '{"v": [1, 2]}')["finish_reason"] != "length"
        with pytest.raises(RequestFailed, match="uniqueItems") as caught:
            model.choice(body, text % '{"v": [1, 1]}')
        assert caught.value.param == param
    assert hermes.choice(tools, call % '{"v": [1, 1]}')["finish_reason"] == "tool_calls"


def test_json_that_a_stop_string_cuts_fails_but_max_tokens_may_cut_it(plain):
    body = formatted(SET)
    assert plain.choice(body, "[1, 1, ", "length")["message"]["content"] == "[1, 1, "
    with pytest.raises(RequestFailed, match=r"does not parse.*'stop'"):
        plain.choice(body | {"stop": ","}, "[1,")
    kept = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    assert plain.choice(body | kept, "[1]<|im_end|>")["message"]["content"] == "[1]<|im_end|>"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"^[\w-.]\p{L}\x{e9}$"}, "-ßé"),
        ({"properties": {"a": {"type": "string", "required": True}}}, {"a": "b"}),
        ({"$schema": DRAFT_7, "unevaluatedProperties": False}, {"a": 1}),
        ({"minimum": 0, "exclusiveMinimum": True, "multipleOf": 0.01}, 0.07),
        ({"oneOf": [INTEGER, STRING], "title": "Either"}, 1),
    ],
)
def test_a_schema_that_llguidance_takes_is_left_as_it_is(plain, schema, value):
    assert json.dumps(schema)[:-1] in plain.engine_request(formatted(schema)).grammar
    assert content(plain, formatted(schema), value) == value


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"pattern": "(?=a"}, "pattern .* is not valid"),
        ({"pattern": "(?=a)((a{999}){999}){999}"}, "repeats too much"),
        ({"uniqueItems": "yes"}, "not a valid schema"),
        ({"not": {"$ref": "#/$defs/nothing"}}, "names nothing"),
        ({"$dynamicRef": "#a"}, "dynamicRef"),
        ({"not": {}}, "Unsatisfiable"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused_before_it_runs(plain, schema, words):
    with pytest.raises(RequestFailed, match=f"'guided_json' cannot be enforced.*{words}"):
        plain.prepare(HELLO | {"guided_json": schema})


def test_a_reference_is_never_fetched(plain, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        for url in f"http://127.0.0.1:{server.server_port}/", (tmp_path / "schema.json").as_uri():
            with pytest.raises(RequestFailed, match="names nothing within the schema"):
                plain.prepare(formatted({"not": {"$ref": url}}))
        server.socket.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.socket.accept()


@pytest.mark.parametrize("as_key", [False, True])
def test_a_runaway_pattern_fails_only_its_line(plain, monkeypatch, as_key):
    monkeypatch.setattr(checking, "CHECK_SECONDS", 0.05)
    pattern, text = r"^(?!b)(a|aa)+\1$", "a" * 80 + "!"
    schema = {"patternProperties": {pattern: INTEGER}} if as_key else {"pattern": pattern}
    start = time.process_time()
    with pytest.raises(RequestFailed, match=r"could not be checked \(it took over"):
        content(plain, formatted(schema), {text: 1} if as_key else text)
    assert time.process_time() - start < 2


def test_a_deep_tagged_union_is_checked_in_time(plain):
    tree = {"kind": "leaf"}
    for _ in range(30):
        tree = {"kind": "not", "left": tree}
    assert content(plain, formatted(model_of(Tree).model_json_schema()), {"v": tree})


def test_disable_additional_properties_closes_each_object_that_lists_its_keys(plain, allows):
    class Inner(BaseModel):
        properties: dict[str, int]

    schema = create_model("Outer", inner=(Inner | None, ...)).model_json_schema()
    switch = {"disable_additional_properties": True}
    good = {"inner": {"properties": {"any": 1}}}
    invented = [good | {"extra": 1}, {"inner": good["inner"] | {"extra": 1}}]
    assert all(allows(formatted(schema), value) for value in invented)
    for body in (
        HELLO | {"structured_outputs": {"json": schema} | switch},
        formatted(schema) | {"structured_outputs": switch},
    ):
        assert [allows(body, value) for value in (good, *invented)] == [True, False, False]
    parts = {"allOf": [{"properties": {key: INTEGER}, "required": [key]} for key in "ab"]}
    assert allows(formatted(parts) | {"structured_outputs": switch}, {"a": 1, "b": 2})


class Address(BaseModel):
    city: str


class Person(BaseModel):
    homes: list[Address]
    by_year: dict[str, Address]
    notes: dict
    boss: "Person | None"


HOME = {"city": "Brest"}
BOSS = {"homes": [HOME], "by_year": {"any": HOME}, "notes": {"any": {"thing": 1}}, "boss": None}
BASE = {"$ref": "#/definitions/a~1b"}
EXTENDED = {
    "definitions": {"a/b": {"properties": {"x": INTEGER}, "required": ["x"]}},
    "properties": {
        "plain": BASE,
        "wrapped": {"allOf": [BASE]},
        "joined": {"allOf": [BASE, {"properties": {"y": INTEGER}}]},
        "beside": BASE | {"properties": {"y": INTEGER}},
        "either": {"properties": {"z": INTEGER}, "anyOf": [BASE, {"required": ["z"]}]},
    },
}
X, XY = {"x": 1}, {"x": 1, "y": 2}


def with_invented_key(value, path=""):
    """The value with a new key in each of its objects in turn, and that object's path."""
    if isinstance(value, dict):
        yield path, value | {"new": HOME}
        for key, inner in value.items():
            yield from (
                (at, value | {key: it}) for at, it in with_invented_key(inner, f"{path}/{key}")
            )
    elif isinstance(value, list):
        yield from ((at, [it]) for at, it in with_invented_key(value[0], path))


@pytest.mark.parametrize(
    ("schema", "good", "maps"),
    [
        (Person, BOSS | {"boss": BOSS}, ("/by_year", "/notes", "/notes/any")),
        (EXTENDED, {"plain": X, "wrapped": X, "joined": XY, "beside": XY, "either": X}, ()),
    ],
)
def test_a_jobs_schema_allows_new_keys_only_in_maps(allows, schema, good, maps):
    body = Defaults(JobOptions(schema=schema).body_defaults).fill("/v1/chat/completions", HELLO)
    assert allows(body, good)
    for path, value in with_invented_key(good):
        assert allows(body, value) == path.endswith(maps), path


def test_a_schema_that_would_take_long_to_close_is_refused():
    links = {str(n): {"$ref": f"#/$defs/{n + 1}", "properties": {}} for n in range(1000)}
    with pytest.raises(ValueError, match="joins too many schemas"):
        JobOptions(schema={"$defs": links})
    options = {"json": {"$defs": links}, "disable_additional_properties": True}
    assert "joins too many schemas" in check(HELLO | {"structured_outputs": options}).message


def test_a_jobs_default_closes_a_format_from_either_side(allows):
    schema = {"properties": {"v": INTEGER}}
    switch = {"structured_outputs": {"disable_additional_properties": True}}
    own = {"structured_outputs": {"json": schema}}

    def allowed(default, given):
        body = Defaults(default).fill("/v1/chat/completions", HELLO | given)
        return allows(body, {"v": 1}), allows(body, {"v": 1, "extra": 1})

    for spelling in {"guided_json": schema}, own:
        assert allowed(switch, spelling) == allowed(spelling, switch) == (True, False)
    assert allowed(switch, formatted(schema)) == (True, False)
    kept_open = {"json": schema, "disable_additional_properties": False}
    assert allowed(switch, {"structured_outputs": kept_open}) == (True, True)


def test_whatever_a_random_model_finishes_pydantic_accepts(tmp_path, plain):
    types = {name: case[0] for name, case in EXACT.items()} | CHECKED
    models = {name: model_of(annotation) for name, annotation in types.items()}
    (quote,) = plain.tokenizer.encode('"', False)
    sampling = {"max_tokens": 100, "logit_bias": {str(quote): 3}}
    cases = [(name, seed) for name in models for seed in range(8)]
    bodies = [
        formatted(models[name].model_json_schema()) | sampling | {"seed": seed}
        for name, seed in cases
    ]
    folder = str(tiny_model(tmp_path))
    server = EngineServer(MachineOptions(device="cpu", threads=1, kv_cache_mb=16))
    try:
        server.load(PinnedModel(folder, server.pin(folder)), give_up=lambda: False)
        answers = ask(server, *bodies)
    finally:
        server.close()

    finished, failed = set(), set()
    for (name, _), answer in zip(cases, answers, strict=True):
        if isinstance(answer, RequestFailed):
            assert answer.code == "schema_mismatch", answer
            failed.add(name)
        elif (choice := answer["choices"][0])["finish_reason"] == "stop":
            text = choice["message"]["content"]
            value = models[name].model_validate_json(text).v
            assert not isinstance(value, set) or len(value) == len(json.loads(text)["v"])
            finished.add(name)
    assert finished == models.keys()
    assert "set of numbers" in failed
    assert failed <= CHECKED.keys()


def test_validate_finds_what_only_the_engine_would_refuse(tmp_path):
    bodies = [
        {"guided_json": BOXED_SET},
        {"guided_json": {"$ref": "#"}},
        {"guided_grammar": "root ::= root"},
        {"guided_grammar": "start: <no_such_token>"},
    ]
    model = str(tiny_model(tmp_path))
    lines = [
        GoodLine(
            n, None, "a", "/v1/completions", model, json.dumps(body | {"prompt": "a"}).encode(), b""
        )
        for n, body in enumerate(bodies)
    ]
    report = count_tokens(lines, TODAY, JobOptions())
    assert [(error.line, error.param) for error in report.errors] == [
        (1, "guided_json"),
        (2, "guided_grammar"),
        (3, "guided_grammar"),
    ]
