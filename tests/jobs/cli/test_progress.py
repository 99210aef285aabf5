"""The progress that `run` and `wait` show."""

import sys
import time

from batchmill.jobs import JobOptions
from batchmill.jobs.cli import report
from testkit.fleet import prompts


def test_a_narrow_terminal_shows_the_whole_reason(client, capsys, monkeypatch):
    job = client.submit(prompts(1), options=JobOptions(queue="gpu-nodes"))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with report.progress() as show:
        show(client.status(job))
    assert "gpu-nodes`." in capsys.readouterr().err


def test_each_job_has_its_own_speed_and_embeddings_count_prompts(client, capsys, monkeypatch):
    fresh = client.status(client.submit(prompts(1)))
    fresh.timing.started_at, fresh.waiting_reason = 1, None
    reports = [("a", 0, 0), ("a", 900, 500), ("b", 100, 0), ("b", 400, 0)]
    with report.progress() as show:
        for step, (job, prompt, completion) in enumerate(reports):
            monkeypatch.setattr(time, "monotonic", lambda step=step: 10 * step)
            manifest = fresh.model_copy(update={"id": job}, deep=True)
            manifest.usage.prompt_tokens, manifest.usage.completion_tokens = prompt, completion
            show(manifest)
    assert capsys.readouterr().err.splitlines() == [
        "0/1 lines, 0 failed, 50 tokens/s.",
        "0/1 lines, 0 failed.",
        "0/1 lines, 0 failed, 30 prompt tokens/s.",
    ]
