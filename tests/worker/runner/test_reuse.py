"""What reuse assumes of seeds and dates, held against the real frontend and engine."""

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


def test_the_answers_that_are_reused_are_those_that_a_new_seed_and_date_leave_alone(
    client, tmp_path
):
    model = tiny_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    server = EngineServer(MachineOptions("cpu", threads=1))
    runner, _ = runner_for(client, server)

    def run(**options):
        job = submit(client, UNCHANGED + CHANGED, model=str(model), **options)
        while runner.drain():
            pass
        records = essence(records_of(client, job))
        assert not any(record["error"] for record in records)
        for body in (record["response"]["body"] for record in records):
            body.pop("created_at", None), body["usage"].pop("input_tokens_details", None)
        return job, records

    later = {"seed": 1, "date": "2025-12-24"}
    try:
        first, before = run()
        _, fresh = run(**later)
        job, reused = run(**later, reuse=first)
    finally:
        server.close()
    is_same = [one == other for one, other in zip(before, fresh, strict=True)]
    assert is_same == [True] * len(UNCHANGED) + [False] * len(CHANGED)
    assert (reused, client.status(job).reused) == (fresh, len(UNCHANGED))
