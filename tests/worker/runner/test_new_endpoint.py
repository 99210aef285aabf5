"""An endpoint without `choices` needs its two halves and their registration, and nothing else."""

import orjson
import pytest

from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.endpoints.base import Endpoint, Request, TextPart
from batchmill.jobs.records import AnswerUsage
from batchmill.jobs.server.dashboard.exchanges import whole
from batchmill.jobs.state import catalog
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.frontend.endpoints import HANDLERS
from batchmill.worker.frontend.endpoints.base import EndpointHandler, Prepared
from batchmill.worker.frontend.processing.prompts import Prompt
from batchmill.worker.serving.engine_server import EngineServer
from testkit.models import tiny_model
from testkit.reading import check
from testkit.running import run_to_end
from testkit.tables import as_csv


class LikelihoodRequest(Request):
    url = "/v1/likelihood"
    input_field = "tokens"
    minimal_body = {"tokens": [0]}  # noqa: RUF012

    tokens: list[int]


class LikelihoodEndpoint(Endpoint):
    schema = LikelihoodRequest
    id_prefix = "like-"

    def count(self, answer):
        return AnswerUsage(prompt_tokens=answer["length"])

    def answer_parts(self, answer):
        return [TextPart("", f"{answer['logprob']:.3f}")]


class LikelihoodHandler(EndpointHandler):
    url = LikelihoodRequest.url

    def prepare(self, request, seed, today, job):
        scoring = EngineRequest(request.tokens, max_tokens=0, prompt_logprobs=0, job=job)
        return Prepared(request, [Prompt(request.tokens)], [scoring])

    def render(self, prepared, completions):
        logprob = sum(completions[0].prompt_logprobs.logprobs())
        return {"logprob": logprob, "length": len(prepared.request.tokens)}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ENDPOINTS, LikelihoodRequest.url, LikelihoodEndpoint())
    HANDLERS.append(LikelihoodHandler)
    yield
    HANDLERS.remove(LikelihoodHandler)


def test_both_registries_have_the_same_urls():
    assert [handler.url for handler in HANDLERS] == list(ENDPOINTS)


def test_its_lines_are_checked_like_any_others():
    assert check({"tokens": [5]}).url == check({"url": "likelihood", "tokens": [5]}).url
    assert "takes 'tokens'; for 'prompt'" in check({"url": "likelihood", "prompt": "a"}).message
    assert "only by /v1/likelihood" in check({"prompt": "a", "tokens": [5]}).message
    assert "seed" not in orjson.loads(check({"tokens": [5]}, set={"seed": 1}).body)


def test_its_answers_are_counted_exported_and_shown(client, tmp_path):
    model = str(tiny_model(tmp_path / "model"))
    scoring = {"prompt": [5, 6, 7], "echo": True, "logprobs": 0, "max_tokens": 0}
    job = client.submit([{"model": model, "tokens": [5, 6, 7]}, {"model": model, **scoring}])
    records = run_to_end(client, EngineServer(MachineOptions("cpu", threads=1)), job)
    toy, completion = (record["response"]["body"] for record in records)
    assert toy["id"].startswith("like-") and "choices" not in toy
    assert toy["logprob"] == sum(completion["choices"][0]["logprobs"]["token_logprobs"][1:])

    manifest = client.status(job)
    assert (manifest.request_counts.completed, manifest.usage.prompt_tokens) == (2, 6)
    assert manifest.finish_reasons == {"length": 1}

    row, _ = as_csv(client, job)
    assert (row["answer"], row["prompt_tokens"]) == (f"{toy['logprob']:.3f}", "3")

    shown = whole(
        client.store, catalog.load(client.store, job), client.open(job, "output.jsonl").readline()
    )
    assert (shown.prompt[0].text, shown.choices[0].answer.text) == ("[5,6,7]", row["answer"])

    # A damaged manifest is rebuilt by counting the result files again.
    client.store.put(f"jobs/{job}/manifest.json", b"damaged")
    assert client.status(job).usage == manifest.usage
