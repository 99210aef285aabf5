"""A worker's part, played step by step in the test's own process."""

import time

from batchmill.jobs import records
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts, Provenance
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.lease import Lease
from batchmill.jobs.tick import Tick

ORIGIN = Provenance(
    system_fingerprint="fp_test",
    model="echo",
    revision="first",
    dtype="float32",
    quantization=None,
    device="cpu",
    isa=None,
    backend="test",
    fallbacks=[],
    tensor_parallel=1,
    versions={},
)


def announce(client, **facts):
    """Write the heartbeat of an idle worker, or replace it."""
    now = time.time()
    times = {"started_at": now, "seen_at": now, "until": now + 3600}
    idle = {"model": None, "device": None, "jobs": [], "shards": 0}
    counts = {"lines": 0, "completion_tokens": 0}
    who = {"name": "test-1-abcd", "queue": "default", "reads_format": Job.newest_format}
    worker = WorkerInfo(**times | idle | counts | who | facts)
    client.store.put(worker.key, worker.encode())


def claim(client, job, shard=0, seconds=60, holder="test"):
    return Lease.claim(client.store, catalog.load(client.store, job), shard, holder, seconds)


def answer(lease, lines, text="yes"):
    """Checkpoint an answer for each line."""
    body = {
        "id": "cmpl-test",
        "system_fingerprint": ORIGIN.system_fingerprint,
        "choices": [{"text": text, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 3, "completion_tokens": 1},
    }
    tally = Counts()
    for _ in lines:
        tally.count_result(records.AnswerUsage(3, 1, 0, ["stop"]), ORIGIN, wants_json=False)
    lease.add_records([records.result(lease.job.token, line, body) for line in lines], tally)
    lease.write()


def answer_all(client, job, text="yes"):
    """Run the job to its end."""
    stored = catalog.load(client.store, job)
    for shard in range(len(stored.shards)):
        if lease := Lease.claim(client.store, stored, shard, "test", 60):
            answer(lease, lease.unrecorded_lines(), text)
    assert not Tick(client).run().troubles
    return job
