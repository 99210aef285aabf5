"""Putting request bodies to a model, and checking what comes back with OpenAI's own types."""

import json
import struct
from datetime import date

import orjson
from openai.types import Completion as TextCompletion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from batchmill.jobs.endpoints import parse_request
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.request import Completion, RequestFailed
from batchmill.worker.frontend import Frontend
from batchmill.worker.models.config import read_config
from batchmill.worker.tokenizing.tokenizer import load_tokenizer

TODAY = date(2031, 2, 3)
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def request_for(body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return parse_request("/v1/responses" if "input" in body else url, orjson.dumps(body))


def as_openai(body):
    """The body after a trip through strict JSON, once OpenAI's types have accepted it."""
    text = orjson.dumps(body | {"id": "x", "created": 0, "model": "m"})  # it writes NaN as null
    checked = json.loads(text)
    if body["object"] == "response":
        Response.model_validate(checked | {"created_at": 0}, strict=True)
        return checked
    for choice in checked["choices"]:
        scores = choice["logprobs"] or {}
        if scores.get("token_logprobs", [0])[:1] == [None]:
            # OpenAI's API gives an echo's first token null, though its types do not allow for it.
            del scores["token_logprobs"][0], scores["top_logprobs"][0]
    schema = ChatCompletion if body["object"] == "chat.completion" else TextCompletion
    schema.model_validate(checked, strict=True)
    return json.loads(text)


def ask(server, *bodies):
    """Run bodies together on a loaded server. Each gives its answer, or its RequestFailed."""
    for key, body in enumerate(bodies):
        server.submit(key, request_for(body), seed=key, today=TODAY)
    answers = {}
    while len(answers) < len(bodies):
        answers.update(server.poll(60))
    outcomes = (answers[key] for key in range(len(bodies)))
    return [each if isinstance(each, RequestFailed) else as_openai(each) for each in outcomes]


class Puppet:
    """A model's frontend with no engine behind it: the test says what the model writes."""

    def __init__(self, folder):
        self.frontend = Frontend(folder, read_config(folder))
        self.tokenizer = load_tokenizer(folder)

    def prepare(self, body, seed=0):
        return self.frontend.prepare(request_for(body), seed, TODAY)

    def engine_request(self, body):
        (engine_request,) = self.prepare(body).engine_requests
        return engine_request

    def prompt(self, body):
        return self.tokenizer.decode(self.engine_request(body).prompt, skip_special_tokens=False)

    def choice(self, body, output, finish_reason="stop", **scores):
        tokens = self.tokenizer.encode(output, False) if isinstance(output, str) else output
        packed = {name: pack_logprobs(listed) for name, listed in scores.items()}
        completion = Completion(tokens, finish_reason, **packed)
        return as_openai(self.frontend.render(self.prepare(body), [completion]))["choices"][0]


def pack_logprobs(listed):
    """A list of `TokenLogprob`, as the engine sends it."""
    width = len(listed[0].top_ids) if listed else 0
    rows = (struct.pack(f"=f{width}i{width}f", own, *ids, *tops) for own, ids, tops in listed)
    return TokenLogprobs(width, b"".join(rows))
