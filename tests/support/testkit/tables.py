"""Jobs over tables, answered by hand, and their results as the CLI writes them."""

import codecs
import csv
import io
import json

from batchmill.jobs import JobOptions, records
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.tables.csv_file import csv_blocks
from batchmill.jobs.tables.table import ResultTable
from batchmill.jobs.tick import Tick
from testkit.evaluating import command
from testkit.handwork import ORIGIN, claim

_USAGE = {"prompt_tokens": 3, "completion_tokens": 1}


def chat(*texts, finish_reason="stop", **more):
    messages = [{"role": "assistant", "content": text} for text in texts]
    choices = [{"message": it, "finish_reason": finish_reason, **more} for it in messages]
    return {"id": "chatcmpl-test", "choices": choices, "usage": _USAGE}


def embeddings(*vectors):
    data = [{"index": at, "embedding": vector} for at, vector in enumerate(vectors)]
    return {"id": "embd-test", "data": data, "usage": _USAGE}


def submit(client, input, id="job", **options):
    options = {"model": "echo", "template": "{{ text }}"} | options
    return client.submit(input, id=id, options=JobOptions(**options))


def finish(client, job, reply=lambda prompt: chat(prompt.upper()), shards=None):
    """Answer the shards, or all. `reply` takes a prompt, and gives a body or a Problem."""
    for shard in shards or range(len(catalog.load(client.store, job).shards)):
        lease, tally, recorded = claim(client, job, shard), Counts(), []
        for line in lease.unrecorded_lines():
            body = json.loads(line.body)
            answer = reply(
                body.get("input") or body.get("text_2") or body["messages"][-1]["content"]
            )
            if isinstance(answer, records.Problem):
                tally.count_failure(answer.code)
                recorded.append(records.failure(lease.job.token, line, answer))
            else:
                tally.count_result(records.AnswerUsage(3, 1), ORIGIN, wants_json=False)
                answer = answer | {"system_fingerprint": ORIGIN.system_fingerprint}
                recorded.append(records.result(lease.job.token, line, answer))
        lease.add_records(recorded, tally)
        lease.write()
    assert not Tick(client).run().troubles
    return job


def results(client, job, *flags, out="out"):
    """Run `batchmill results`, and return what it said."""
    done = command("results", job, "--store", client.store.address, "--out", out, *flags)
    assert done.exit_code == 0, done.stderr
    return done.stderr


def as_csv(client, job, texts=None):
    """The rows of a job's CSV, or of one that has these records in place of the job's own."""
    texts = texts or [json.dumps(record).encode() for record in client.results(job)]
    pairs = [(json.loads(text), text) for text in texts]
    data = b"".join(csv_blocks(ResultTable(client.store, job, lambda: pairs, partial=False)))
    assert data.startswith(codecs.BOM_UTF8)
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def csv_rows(path="out/results.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))
