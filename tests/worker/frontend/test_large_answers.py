"""The limits on an answer's size, and the memory and the bytes of one with log-probabilities."""

import pickle
import random
import struct
import tracemalloc

import orjson
import pytest

from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.worker.engine.logprobs import TokenLogprob
from batchmill.worker.engine.request import Completion, RequestFailed
from testkit.asking import HELLO, Puppet, pack_logprobs, request_for
from testkit.models import TOKENS, tiny_model

SCORED_CHAT = HELLO | {"logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return Puppet(tiny_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=1 << 18))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (SCORED_CHAT | {"n": 128, "max_tokens": 1000}, "top_logprobs"),
        (SCORED_CHAT | {"n": 128, "min_tokens": 745}, "top_logprobs"),
        (HELLO | {"logprobs": True, "n": 100, "max_completion_tokens": 20_001}, "logprobs"),
        ({"prompt": ["a"] * 10, "n": 100, "logprobs": 1, "max_tokens": 1001}, "logprobs"),
    ],
)
def test_too_many_logprobs_are_refused_without_a_model(body, param):
    with pytest.raises(InvalidRequest, match="one line may have 2,000,000") as caught:
        request_for(body)
    assert (caught.value.problem.code, caught.value.problem.param) == ("invalid_request", param)


@pytest.mark.parametrize(
    ("body", "more", "param"),
    [
        ({"prompt": [5] * 999, "n": 100, "echo": True, "logprobs": 19}, {}, "logprobs"),
        ({"prompt": ["a"] * 8, "n": 128}, {"max_tokens": 16_384}, "n"),
        ({"prompt": [[5] * 16_383] * 8, "n": 128, "return_token_ids": True}, {}, "n"),
    ],
    ids=["scored prompts", "tokens", "repeated prompts"],
)
def test_an_answer_may_reach_a_limit_and_not_pass_it(roomy, body, more, param):
    body = body | {"max_tokens": 1} | more
    roomy.prepare(body)
    with pytest.raises(RequestFailed, match="one line may have") as caught:
        roomy.prepare(body | {"max_tokens": body["max_tokens"] + 1})
    assert (caught.value.code, caught.value.param) == ("invalid_request", param)


@pytest.mark.parametrize(
    ("body", "max_tokens"),
    [(SCORED_CHAT, 95_238), (SCORED_CHAT | {"n": 128}, 744), (HELLO | {"n": 128}, 131_072)],
)
def test_a_chat_without_a_limit_stops_where_its_answer_would_be_too_large(roomy, body, max_tokens):
    assert {each.max_tokens for each in roomy.prepare(body).engine_requests} == {max_tokens}


def random_answer(length, width):
    dice = random.Random(length)

    def logprob():
        number = -dice.random() * dice.choice([0, 1e-9, 1, 30, 1e20, float("inf")])
        return struct.unpack("f", struct.pack("f", number))[0]

    ids = range(TOKENS + 3)  # the last are padding, and share the empty label
    tokens = dice.choices(ids, k=length)
    scores = [
        TokenLogprob(logprob(), dice.sample(ids, width), [logprob() for _ in range(width)])
        for _ in tokens
    ]
    return tokens, scores


def label_of(piece):
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@pytest.mark.parametrize(("length", "width"), [(0, 2), (1, 0), (3, 1), (512, 3), (1100, 20)])
def test_logprobs_have_the_bytes_that_plain_objects_would_get(roomy, length, width):
    tokens, scores = random_answer(length, width)
    pieces = roomy.tokenizer.token_bytes

    def written(body):
        completion = Completion(tokens, "length", logprobs=pack_logprobs(scores))
        (choice,) = roomy.frontend.render(roomy.prepare(body), [completion])["choices"]
        return orjson.dumps(choice["logprobs"])

    def entry(token, logprob):
        piece = pieces[token]
        logprob = -9999.0 if logprob == float("-inf") else logprob
        return {"token": label_of(piece), "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(token, own) | {"top_logprobs": list(map(entry, ids, tops))}
        for token, (own, ids, tops) in zip(tokens, scores, strict=True)
    ]
    chat = written(SCORED_CHAT | {"top_logprobs": width})
    assert chat == orjson.dumps({"content": content, "refusal": None})

    alternatives = [{} for _ in content]
    for row, each in zip(alternatives, content, strict=True):
        for other in [*each["top_logprobs"], each]:
            row.setdefault(other["token"], other["logprob"])
    text = written({"prompt": "a", "logprobs": width})
    assert text == orjson.dumps(
        {
            "tokens": [each["token"] for each in content],
            "token_logprobs": [each["logprob"] for each in content],
            "top_logprobs": alternatives,
            "text_offset": orjson.loads(text)["text_offset"],
        }
    )


def test_an_answer_takes_little_more_memory_than_its_text(roomy):
    tokens, scores = random_answer(100, width=20)
    sent = pickle.dumps(Completion(tokens, "length", logprobs=pack_logprobs(scores)))
    prepared = roomy.prepare(SCORED_CHAT | {"n": 24, "max_tokens": 100})
    tracemalloc.start()
    try:
        body = roomy.frontend.render(prepared, [pickle.loads(sent) for _ in range(24)])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.6 * len(orjson.dumps(body))
