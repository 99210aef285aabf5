import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchmill.worker.engine.logprobs import TokenLogprob
from batchmill.worker.engine.request import Completion
from batchmill.worker.engine.sampling.stop_strings import StopStrings
from testkit.asking import HELLO

TEXT = {"prompt": "a", "max_tokens": 99}


def until_stopped(model, body, text):
    """The choice that the engine's stop check and the frontend make of `text` between them."""
    stops, tokens = StopStrings(model.tokenizer, model.engine_request(body)), []
    for token in model.tokenizer.encode(text, False):
        tokens.append(token)
        if stops.hit(token):
            return model.choice(body, tokens, "stop")
    return model.choice(body, tokens, "length")


def scored(tokens):
    return [TokenLogprob(-2.0, [token], [-2.0]) for token in tokens]


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason"),
    [
        ({"stop": "n t"}, "i", "stop"),  # the tokens are "in" and " the"
        ({"stop": "n t", "include_stop_str_in_output": True}, "in t", "stop"),
        ({"stop": ["he", "th"]}, "in ", "stop"),
        ({"stop": "😀"}, "in the é", "stop"),
        ({"stop": "😁"}, "in the é😀 in!", "length"),
        ({"stop": "!"}, "in the é😀 in", "stop"),
        ({"stop": "in", "min_tokens": 1}, "in the é😀 ", "stop"),
        ({"stop": "ai"}, "in the é😀 in!", "length"),  # the prompt is not searched
    ],
)
def test_stop_strings_cut_the_text_wherever_tokens_split(plain, fields, text, finish_reason):
    choice = until_stopped(plain, TEXT | fields, "in the é😀 in!")
    assert (choice["text"], choice["finish_reason"]) == (text, finish_reason)


@given(st.text("the né", max_size=20), st.text("the né", min_size=1, max_size=3))
def test_a_stop_string_cuts_where_a_search_of_the_text_would(plain, text, stop):
    choice = until_stopped(plain, TEXT | {"stop": stop}, text)
    assert choice["text"] == text.partition(stop)[0]
    assert choice["finish_reason"] == ("stop" if stop in text else "length")


def test_a_stop_token_is_counted_but_not_shown(plain):
    tokens = plain.tokenizer.encode("ab")
    body = TEXT | {"stop_token_ids": tokens[1:], "return_token_ids": True}
    choice = plain.choice(body, tokens)
    assert (choice["text"], choice["token_ids"]) == ("a", tokens)
    assert plain.choice(body | {"include_stop_str_in_output": True}, tokens)["text"] == "ab"


def test_special_tokens_are_shown_on_request(plain):
    assert plain.choice(TEXT, "a<|im_start|>b<|im_end|>")["text"] == "ab"
    showing = TEXT | {"skip_special_tokens": False}
    assert plain.choice(showing, "a<|im_start|>b<|im_end|>")["text"] == "a<|im_start|>b"
    assert 1 in plain.engine_request(showing | {"stop": "<|im_start|>"}).stop_token_ids


def test_a_character_cut_short_is_replaced(plain):
    assert plain.choice(TEXT, plain.tokenizer.encode("é😀")[:-1], "length")["text"] == "é\ufffd"


def test_a_leading_space_continues_a_prompt_but_does_not_open_a_message(sentencepiece):
    assert sentencepiece.choice(TEXT, "the cat")["text"] == " the cat"
    assert sentencepiece.choice(HELLO, "the cat")["message"]["content"] == "the cat"


def test_chat_logprobs_carry_each_tokens_bytes(plain):
    tokens = plain.tokenizer.encode("theé")
    body = HELLO | {"logprobs": True, "top_logprobs": 1}
    content = plain.choice(body, tokens, logprobs=scored(tokens))["logprobs"]["content"]
    first = {"token": "the", "logprob": -2.0, "bytes": [116, 104, 101]}
    assert content[0] == first | {"top_logprobs": [first]}
    assert [entry["token"] for entry in content] == ["the", "bytes:\\xc3", "bytes:\\xa9"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "theé"


def test_an_echo_scores_all_but_its_first_token(plain):
    prompt, output = plain.tokenizer.encode("é the"), plain.tokenizer.encode("in")
    body = {"prompt": "é the", "echo": True, "logprobs": 1}
    passed_over = [TokenLogprob(-3.0, prompt[2:], [-1.0])]
    choice = plain.choice(body, output, prompt_logprobs=scored(prompt[1:]), logprobs=passed_over)
    assert choice["text"] == "é thein"
    assert choice["logprobs"] == {
        "tokens": ["bytes:\\xc3", "bytes:\\xa9", " the", "in"],
        "token_logprobs": [None, -2.0, -2.0, -3.0],
        "top_logprobs": [None, {"bytes:\\xa9": -2.0}, {" the": -2.0}, {" the": -1.0, "in": -3.0}],
        "text_offset": [0, 0, 1, 5],
    }


def test_offsets_point_into_the_text_despite_a_bos(sentencepiece):
    body = {"prompt": "the a", "echo": True, "logprobs": 0}
    prompt, output = (
        sentencepiece.engine_request(body).prompt,
        sentencepiece.tokenizer.encode("the")[1:],
    )
    choice = sentencepiece.choice(
        body, output, prompt_logprobs=scored(prompt[1:]), logprobs=scored(output)
    )
    assert choice["text"] == "the a the"
    assert choice["logprobs"]["tokens"] == ["<s>", " the", " a", " the"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 5]


def test_no_nan_or_infinity_reaches_the_json(plain):
    scores = [TokenLogprob(-math.inf, [6, 7], [-0.5, math.nan])]
    text = plain.choice(TEXT | {"logprobs": 2}, [5], logprobs=scores)["logprobs"]
    assert list(text["top_logprobs"][0].values()) == [-0.5, -9999, -9999]
    chat = plain.choice(HELLO | {"logprobs": True}, [5], logprobs=scores)["logprobs"]
    assert chat["content"][0]["logprob"] == -9999


def test_usage_counts_a_prompt_once_and_every_choice(plain):
    prepared = plain.prepare({"prompt": ["ab", "xyz"], "n": 2, "echo": True})
    completions = [Completion([5] * size, "length", cached_tokens=size) for size in (0, 1, 1, 2)]
    body = plain.frontend.render(prepared, completions)
    texts = [(choice["index"], choice["text"]) for choice in body["choices"]]
    assert texts == [(0, "ab"), (1, "ab#"), (2, "xyz#"), (3, "xyz##")]
    assert body["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 4,
        "total_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 1},
    }
