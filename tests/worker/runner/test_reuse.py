"""What reuse assumes of seeds and dates, held against the real frontend and engine."""

import json

import pytest

from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.serving.engine_server import EngineServer
from testkit.counting import records_of, runner_for, submit
from testkit.fleet import essence
from testkit.models import tiny_model

# As Granite's template, it reads the clock only for a chat that has no system prompt.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ strftime_now('%B %d') }}{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)
USER, SYSTEM = {"role": "user", "content": "hi"}, {"role": "system", "content": "Be brief."}
SCORED = {"max_tokens": 4, "logprobs": 1}
LATER = {"seed": 1, "date": "2025-12-24"}
UNCHANGED = [
    {"prompt": "a", "temperature": 0, "n": 2, **SCORED},
    {"prompt": "a", "temperature": 0, "mirostat_mode": 2, **SCORED},
    {"prompt": ["a", "b"], "seed": 3, "n": 2, **SCORED},
    {"prompt": "scored", "echo": True, "logprobs": 0, "max_tokens": 0},
    {"prompt": "a", "labels": ["yes", "no"]},
    {"messages": [SYSTEM, USER], "temperature": 0, "max_tokens": 4},
    {"input": "hi", "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 4},
]
CHANGED = [
    {"prompt": "a", **SCORED},
    {"messages": [USER], "temperature": 0, "max_tokens": 4, "logprobs": True},
    {"input": "hi", "temperature": 0, "max_output_tokens": 4},
]


@pytest.fixture
def run(client, tmp_path):
    """Runs a job on the model in `tmp_path`, and gives its manifest and its records' essence."""
    server = EngineServer(MachineOptions("cpu", threads=1))
    runner, _ = runner_for(client, server)

    def run(lines, **options):
        job = submit(client, lines, model=str(tmp_path / "model"), **options)
        while runner.drain():
            pass
        records = essence(records_of(client, job))
        assert not any(record["error"] for record in records)
        for body in (record["response"]["body"] for record in records):
            body.pop("created_at", None), body["usage"].pop("input_tokens_details", None)
        return client.status(job), records

    yield run
    server.close()


def test_the_answers_that_are_reused_are_those_that_a_new_seed_and_date_leave_alone(run, tmp_path):
    (tiny_model(tmp_path / "model") / "chat_template.jinja").write_text(TEMPLATE)
    lines = UNCHANGED + CHANGED
    first, before = run(lines)
    _, fresh = run(lines, **LATER)
    is_same = [one == other for one, other in zip(before, fresh, strict=True)]
    assert is_same == [True] * len(UNCHANGED) + [False] * len(CHANGED)
    manifest, reused = run(lines, **LATER, reuse=first.id)
    assert (reused, manifest.reused) == (fresh, len(UNCHANGED))


def test_vectors_and_scores_are_copied_until_the_model_pools_otherwise(run, tmp_path):
    model = tiny_model(tmp_path / "model")
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()]
    (model / "modules.json").write_text(json.dumps(modules))
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    lines = [
        {"url": "/v1/embeddings", "input": "one text"},
        {"url": "/v1/embeddings", "input": "one text", "encoding_format": "base64"},
        {"url": "/v1/rerank", "query": "one", "documents": ["a", "b"]},
        {"url": "/v1/score", "text_1": "one", "text_2": "a"},
    ]
    _, fresh = run(lines, **LATER)
    first, twice = run(lines[::-1] + lines)
    assert first.deduplicated == 4
    assert [it["response"] for it in twice[4:]] == [it["response"] for it in fresh]
    manifest, reused = run(lines, **LATER, reuse=first.id)
    assert (reused, manifest.reused) == (fresh, 4)
    assert manifest.usage.copied_prompt_tokens == manifest.usage.prompt_tokens > 0

    (model / "config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    manifest, shorter = run(lines, reuse=first.id)
    assert (manifest.reused, len(shorter[0]["response"]["body"]["data"][0]["embedding"])) == (0, 8)
