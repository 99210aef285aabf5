"""A store with one of everything that the dashboard shows. Much of its users' text is markup."""

import time
from unittest.mock import patch

from batchmill.jobs import JobOptions, records
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.schedules import editing, firing, registry
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.state.job import JobState
from batchmill.jobs.state.lease import Lease, Pace, Report
from batchmill.jobs.submit import sharding
from testkit.evaluating import answer_job, doubler, evaluate, stand_in_checkpoint, tick, write_suite
from testkit.fleet import prompts, write_jsonl
from testkit.handwork import ORIGIN, answer, answer_all, claim
from testkit.serving import chat_lines

MARKUP = '</div><script>alert(1)</script><img src=x onerror="alert(2)">{{ 7*7 }}&amp;'
LONG_PROMPT = "Read this. " + "Some words of context. " * 300 + "What was it about?"
LONG_ANSWER = "It goes on. " * 600 + "The end."
CUT_SHORT = (3, 40, 58)  # lines of the job `choices`
_WATCHING = """
name = "training"
[models]
candidate.each = "checkpoint-*"
reference.model = "some-organisation/a-model-with-a-long-name-7B-Instruct"
quantized = { model = "some-organisation/a-model-with-a-long-name-7B-Instruct", quantize = "int4" }
[tasks.helpfulness]
scorer = "judge"
data = "data.jsonl"
limit = 4
prompt = "Twice {{ n }} is"
judge = { model = "big/judge", prompt = "Is {{ output }} right?", chat = false }
"""


def populate(server, folder):
    """Returns the id of the batch that came through the API."""
    client = server.client
    requests = prompts(60, special={1: MARKUP + "x" * 300})
    requests[0]["custom_id"] = MARKUP
    broken = [*["{no"] * 5, {"model": "echo", "prompt": "hi", MARKUP: 1}, requests[29]]
    options = JobOptions(metadata={MARKUP[:60]: MARKUP})
    answer_all(client, client.submit(requests + broken, id="done", options=options), MARKUP)
    _many_choices(client)
    _other_answers(client)
    _evaluations(client, folder)
    _training_run(client, folder / "training")
    _failing_schedule(client, folder)
    upload = server.upload(chat_lines(2), "tickets <b>.jsonl")
    order = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
    batch = server.api.batches.create(input_file_id=upload.id, metadata={"team": "search"}, **order)
    client.cancel(batch.id)
    _running(client)
    dead_letters.set_aside(client.store, "token", time.time(), MARKUP, MARKUP, b"")
    return batch.id


def answer_with(client, job, reply):
    """Answer every line, so that the next tick ends the job. `reply(line)` gives a body."""
    stored = catalog.load(client.store, job)
    for shard in range(len(stored.shards)):
        lease, tally, recorded = Lease.claim(client.store, stored, shard, "test", 60), Counts(), []
        for line in lease.unrecorded_lines():
            endpoint = ENDPOINTS[line.url]
            usage = {"prompt_tokens": 3, "completion_tokens": 1}
            body = {"id": f"{endpoint.id_prefix}test", "usage": usage, **reply(line)}
            body["system_fingerprint"] = ORIGIN.system_fingerprint
            tally.count_result(endpoint.count(body), ORIGIN, wants_json=False)
            recorded.append(records.result(lease.job.token, line, body))
        lease.add_records(recorded, tally)
        lease.write()


def _many_choices(client):
    """Line 1 is long, and line 3 has eight choices, of which the seventh is cut short."""

    def reply(line):
        if line.number == 3:
            texts = [(f"Guess {n}", "length" if n == 7 else "stop") for n in range(1, 9)]
        else:
            reason = "length" if line.number in CUT_SHORT else "stop"
            texts = [(LONG_ANSWER if line.number == 1 else 'Not "finish_reason":"length"', reason)]
        return {"choices": [{"text": text, "finish_reason": reason} for text, reason in texts]}

    with patch.object(sharding, "SECTION_LINES", 32):
        client.submit(prompts(60, special={1: LONG_PROMPT}), id="choices")
    answer_with(client, "choices", reply)
    tick(client)


def _other_answers(client):
    """The job `kinds` has labels, an embedding and a ranking."""
    bodies = {
        "/v1/completions": {"prompt": "Which?", "labels": [MARKUP, "b"]},
        "/v1/embeddings": {"input": MARKUP},
        "/v1/rerank": {"query": "Which?", "documents": [LONG_PROMPT, MARKUP]},
    }
    ranking = [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 1.2345e-5}]
    answers = {
        "/v1/completions": {"choices": [_label(MARKUP, "b") | {"finish_reason": "stop"}]},
        "/v1/embeddings": {"data": [{"embedding": [-0.5] * 384}]},
        "/v1/rerank": {"results": ranking},
    }
    lines = [{"url": url, "body": body} for url, body in bodies.items()]
    client.submit(lines, id="kinds", options=JobOptions(model="echo"))
    answer_with(client, "kinds", lambda line: answers[line.url])


def _label(chosen, other):
    return {"text": chosen, "label_probabilities": {chosen: 0.75, other: 0.25}}


def _training_run(client, folder):
    """Three models and a judge. Step 100 has its report, and step 200 waits for its judge."""
    for name in ("checkpoint-100", "checkpoint-200"):
        stand_in_checkpoint(folder / name)
    (folder / "checkpoint-300").mkdir()
    _add(client, "training", write_suite(folder, _WATCHING))
    first, second = firing.run_now(client, "training").split()
    for run in (first, second):
        answer_job(client, run, doubler())
    tick(client)
    answer_job(client, f"{first}-judge", lambda _: _label("yes", "no"))


def _evaluations(client, folder):
    """The run `first`, whose job is deleted, and a scheduled one that regressed against it."""
    suite = write_suite(folder)
    evaluate(client, suite, run_id="first")
    client.delete("first")
    _add(client, "nightly", suite, "Asia/Tokyo")
    run = _fire(client, "nightly", days_due=1)
    answer_job(client, run, doubler(wrong=range(10), mistake=MARKUP))
    tick(client)


def _failing_schedule(client, folder):
    """It ran a suite, then an input that failed after two missed days, and is now overdue."""
    _add(client, "enrich", write_suite(folder / "other"))
    client.cancel(firing.run_now(client, "enrich"))
    _add(client, "enrich", str(write_jsonl(folder / "requests.jsonl", prompts(3))))
    run = _fire(client, "enrich", days_due=3)
    answer_job(client, run, lambda _: records.Problem("context_length_exceeded", "It is too long."))
    tick(client)
    _set_back(client, "enrich", days=4)


def _add(client, name, source, timezone="UTC"):
    draft = editing.draft(name, "0 2 * * *", timezone, source, False)
    editing.add(client.store, draft, JobOptions(), replace=True)


def _fire(client, name, days_due):
    """Returns the id of the run."""
    _set_back(client, name, days_due)
    firing.fire(client, name)
    return min(registry.load(client.store, name).runs, key=lambda run: run.due_at).id


def _set_back(client, name, days):
    def change(schedule):
        schedule.next_at -= days * 86_400

    registry.update(client.store, name, change)


def _running(client):
    lease = claim(client, client.submit(prompts(20, MARKUP), id="running"), seconds=3600)
    JobState.update(
        client.store,
        lease.job.state_key,
        lambda state: setattr(state, "started_at", time.time() - 60),
    )
    lease.report(Report(pace=Pace(at=time.time(), tokens_a_second=1, tokens_a_line=200)))
    answer(lease, lease.unrecorded_lines()[:5])
    now = time.time()
    worker = WorkerInfo(
        name="mill-7",
        queue="default",
        model=MARKUP,
        device="cpu",
        started_at=now,
        seen_at=now,
        until=now + 3600,
        jobs=["running"],
        shards=1,
        lines=5,
        completion_tokens=5,
    )
    client.store.put(worker.key, worker.encode())
