"""Embeddings, reranking and scores as lines of a job, and through the Batch API."""

import json
from datetime import date

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from batchmill.jobs import JobOptions
from batchmill.jobs.state import catalog
from batchmill.jobs.store.versioned import SECOND_FORMAT
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.entrypoints.validate import count_tokens
from batchmill.worker.serving.engine_server import EngineServer
from testkit.pooling import tiny_embedder
from testkit.reading import check, read
from testkit.running import run_to_end
from testkit.serving import in_thread
from testkit.tables import as_csv


@pytest.mark.parametrize(
    ("line", "url"),
    [
        ({"input": "a"}, "/v1/responses"),
        ({"input": [{"role": "user", "content": "a"}]}, "/v1/responses"),
        ({"input": ["a", "b"]}, "/v1/embeddings"),
        ({"input": [5, 6]}, "/v1/embeddings"),
        ({"input": "a", "dimensions": 8}, "/v1/embeddings"),
        ({"input": "a", "url": "embeddings"}, "/v1/embeddings"),
        ({"query": "a", "documents": [{"text": "b"}]}, "/v1/rerank"),
        ({"text_1": "a", "text_2": ["b", "c"]}, "/v1/score"),
        ({"queries": "a", "documents": "b", "url": "/score"}, "/v1/score"),
    ],
)
def test_a_line_goes_to_the_endpoint_that_its_fields_imply(line, url):
    assert check(line).url == url


def test_a_default_that_only_embeddings_take_sends_a_text_there():
    line = check({"input": "a"}, set={"dimensions": 8})
    assert (line.url, json.loads(line.body)["dimensions"]) == ("/v1/embeddings", 8)
    items = {"input": [{"role": "user", "content": "a"}]}
    assert check(items, set={"dimensions": 8}).url == "/v1/responses"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"url": "embeddings", "input": []}, "'input' must not be empty"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": ["a", None]}, "should be text"),
        ({"input": ["a"], "dimensions": 0}, "'dimensions'"),
        ({"input": ["a"], "encoding_format": "bytes"}, "'encoding_format'"),
        ({"input": ["a"], "truncate_prompt_tokens": 0}, "at least 1"),
        ({"input": ["a"], "temperature": 0}, "supported only by /v1/chat"),
        ({"query": "a", "documents": []}, "'documents' must not be empty"),
        ({"query": "a", "documents": [3]}, "holds 3"),
        ({"query": "a" * 20_000, "documents": ["b"] * 2000}, "40,002,000 characters"),
        ({"query": "a", "url": "rerank"}, "'documents' is required"),
        ({"text_1": ["a", "b"], "text_2": "c"}, "'text_2' has 1 texts for 2"),
        ({"text_1": "a", "queries": "a", "text_2": "c"}, "another name for 'text_1'"),
        ({"query": "a column", "answer": "another"}, "--template"),
        ({"instruction": "a column", "input": "another"}, "--template"),
    ],
)
def test_a_bad_line_is_refused_with_the_cause(line, words):
    assert words in check(line).message


def test_a_batch_is_answered_counted_exported_and_shown(tmp_path):
    model = str(tiny_embedder(tmp_path / "model", "llama", "LlamaModel"))
    bodies = [
        ("embeddings", {"input": ["<b>fox</b>", "hen"]}),
        ("embeddings", {"input": "hen", "encoding_format": "base64"}),
        ("rerank", {"query": "hen", "documents": ['a ,"results": b', "hen"], "top_n": 1}),
        ("score", {"text_1": "hen", "text_2": ["hen", "fox"]}),
        (None, {"input": "x" * 200}),
        ("responses", {"input": "hen"}),
    ]
    content = "".join(
        json.dumps({"custom_id": f"r{at}", "url": url, "body": {"model": "e", **body}}) + "\n"
        for at, (url, body) in enumerate(bodies)
    )
    with in_thread(tmp_path / "store", aliases=[f"e={model}"]) as server:
        client, job = server.client, server.create(content.encode(), endpoint="/v1/embeddings").id
        assert catalog.load(client.store, job).format == SECOND_FORMAT
        records = run_to_end(client, EngineServer(MachineOptions("cpu", threads=1)), job)
        batch = server.api.batches.retrieve(job)
        answers = [record["response"]["body"] for record in server.records(batch.output_file_id)]
        page = server.http.get(f"/jobs/{job}/results").text
        usage = client.status(job).usage
        client.store.put(f"jobs/{job}/manifest.json", b"damaged")  # so the files are counted again
        assert client.status(job).usage == usage

    listed = CreateEmbeddingResponse.model_validate(answers[0], strict=True)
    assert [len(entry.embedding) for entry in listed.data] == [64, 64]
    assert all(float(str(np.float32(number))) == number for number in listed.data[0].embedding)
    (best,) = answers[2]["results"]
    assert (best["index"], best["relevance_score"]) == (1, answers[3]["data"][0]["score"])
    assert best["relevance_score"] == pytest.approx(1)
    errors = [record["error"]["code"] for record in records[4:]]
    assert errors == ["context_length_exceeded", "invalid_request"]

    report = count_tokens(read(content, model=model, embed=True), date.today(), JobOptions())
    assert [error.code for error in report.errors] == errors
    tokens = sum(answer["usage"]["prompt_tokens"] for answer in answers)
    assert (
        tokens == report.models[0].prompt_tokens == usage.total_tokens == batch.usage.input_tokens
    )

    rows = as_csv(server.client, job)
    assert json.loads(rows[1]["embedding"]) == listed.data[1].embedding
    assert json.loads(rows[2]["answer"])[0]["index"] == 1
    assert "&lt;b&gt;fox" in page and f"{listed.data[1].embedding[0]:.4f}" in page
