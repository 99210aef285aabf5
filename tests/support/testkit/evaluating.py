"""Suites, and evaluations whose answers a test dictates, with no worker and no model."""

import json
import logging
import signal
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from batchmill.jobs import records
from batchmill.jobs.cli.commands import app
from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.lease import Lease
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.tick import Tick
from testkit.handwork import ORIGIN

DOUBLING = """
[models.main]
model = "some/model"

[tasks.double]
scorer = "number"
data = "data.jsonl"
prompt = "Twice {{ n }} is"
"""


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def doubling_rows(numbers):
    return [{"n": n, "answer": 2 * n} for n in numbers]


def write_suite(folder, text=DOUBLING, rows=None):
    """The suite `nightly`, with data.jsonl beside it: by default, 40 numbers to double."""
    folder.mkdir(exist_ok=True)
    write_rows(folder / "data.jsonl", doubling_rows(range(40)) if rows is None else rows)
    (folder / "nightly.toml").write_text(text)
    return str(folder / "nightly.toml")


def stand_in_checkpoint(folder):
    """Files that look whole, for runs whose answers a test dictates."""
    from safetensors.numpy import save_file

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    save_file({"weight": np.ones(4)}, folder / "model.safetensors")
    return folder


def doubler(wrong=(), failing=(), mistake="-1"):
    """A model for DOUBLING, which errs on some numbers and fails on others."""

    def reply(request):
        n = int(request["prompt"].split()[-2])
        if n in failing:
            return records.Problem("out_of_memory", "There was no room.")
        return mistake if n in wrong else f" {2 * n}."

    return reply


def answer_job(client, job_id, reply, **provenance):
    """Record `reply(body)`, a Problem or one or more texts or choices, for each request."""
    job, origin = catalog.load(client.store, job_id), ORIGIN.model_copy(update=provenance)
    for shard in range(len(job.shards)):
        lease, tally, recorded = Lease.claim(client.store, job, shard, "test", 60), Counts(), []
        for line in lease.unrecorded_lines():
            text = reply(json.loads(line.body))
            if isinstance(text, records.Problem):
                tally.count_failure(text.code)
                recorded.append(records.failure(job.token, line, text))
                continue
            texts = text if isinstance(text, list) else [text]
            choices = [it if isinstance(it, dict) else {"text": it} for it in texts]
            endpoint = ENDPOINTS[line.url]
            body = {
                "id": f"{endpoint.id_prefix}test",
                "choices": [{"finish_reason": "stop"} | choice for choice in choices],
                "usage": {"prompt_tokens": 3, "completion_tokens": 1},
                "system_fingerprint": origin.system_fingerprint,
            }
            tally.count_result(endpoint.count(body), origin, wants_json=False)
            recorded.append(records.result(job.token, line, body))
        lease.add_records(recorded, tally)
        lease.write()


def assemble(client, job_id):
    """End a job whose every line has its record, as its last worker would."""
    job = catalog.load(client.store, job_id)
    assert end_job(client, ProgressReader(client.store, job).snapshot())


def command(*arguments):
    """The CLI within this process, which gets its logging and its signal handler back."""
    root, on_term = logging.getLogger(), signal.getsignal(signal.SIGTERM)
    handlers = root.handlers[:]
    try:
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        root.handlers = handlers
        signal.signal(signal.SIGTERM, on_term)


def submit(client, suite, run_id=None):
    return queued.submit(client, make_plan(load_suite(suite)), run_id)


def tick(client):
    done = Tick(client).run()
    assert not done.troubles
    return done.counts


def evaluate(client, suite, reply=None, run_id=None, **provenance):
    """One whole run. Returns its report."""
    run_id = submit(client, suite, run_id)
    answer_job(client, run_id, reply or doubler(), **provenance)
    tick(client)
    return runs.report(client.store, run_id)
