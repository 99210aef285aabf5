"""What a job makes of answers that have reasoning: its counts, advice, tables and pages."""

import csv
import json

import pytest

from batchmill.jobs import records
from batchmill.jobs.cli.report import summary
from batchmill.jobs.endpoints import endpoint_of
from batchmill.jobs.evaluation.suites.generation import Regex
from batchmill.jobs.evaluation.suites.tasks import Question
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.result_files import recount
from batchmill.jobs.tick import Tick
from testkit.handwork import ORIGIN, claim

THOUGHT = '<script>41</script> "incomplete_reasoning":true'
DONE = {"message": {"content": "42", "reasoning": THOUGHT}, "finish_reason": "stop"}
CUT = {
    "message": {"content": None, "reasoning": "Perhaps"},
    "finish_reason": "length",
    "incomplete_reasoning": True,
}


@pytest.fixture
def finished(server):
    """The lease of a job's one shard, with three answers of which two have a choice cut off."""
    line = {"model": "echo", "messages": [{"role": "user", "content": "Six sevens?"}]}
    lease = claim(server.client, server.client.submit([line] * 3))
    tally, recorded = Counts(), []
    for line in lease.unrecorded_lines():
        usage = {"prompt_tokens": 3, "completion_tokens": 9}
        body = {
            "id": "chatcmpl-test",
            "system_fingerprint": ORIGIN.system_fingerprint,
            "choices": [[DONE], [CUT], [DONE, CUT]][line.number - 1],
            "usage": usage | {"completion_tokens_details": {"reasoning_tokens": 7}},
        }
        tally.count_result(endpoint_of(body["id"]).count(body), ORIGIN, wants_json=False)
        recorded.append(records.result(lease.job.token, line, body))
    lease.add_records(recorded, tally)
    lease.write()
    assert not Tick(server.client).run().troubles
    return lease.job


def test_a_job_counts_reasoning_and_advises_on_what_was_cut_off(server, finished):
    manifest = server.client.status(finished.id)
    assert (manifest.incomplete_reasoning, manifest.usage.reasoning_tokens) == (2, 21)
    manifest.timing.started_at = manifest.timing.created_at  # a real worker records it
    assert "27 completion tokens (21 of reasoning)" in summary(manifest)
    for text in summary(manifest), server.http.get(f"/jobs/{finished.id}").text:
        assert "2 answers ran out of tokens while thinking" in text
        assert "thinking_token_budget" in text
    assert (
        server.api.batches.retrieve(finished.id).usage.output_tokens_details.reasoning_tokens == 21
    )
    counts, _ = recount(server.client.store, finished, Counts())
    assert (counts.incomplete_reasoning, counts.reasoning_tokens) == (2, 21)

    older = json.loads(manifest.encode())
    del older["incomplete_reasoning"], older["usage"]["reasoning_tokens"]
    assert "thinking" not in summary(Manifest.decode(json.dumps(older).encode()))
    cut_json = manifest.model_copy(update={"truncated_json": 1})
    assert "disable_additional_properties" in summary(cut_json)


def test_a_table_has_the_answer_alone_and_a_page_has_both(server, finished):
    table = server.http.get(f"/jobs/{finished.id}/files/results.csv").content.decode("utf-8-sig")
    rows = [(row["answer"], row["other_answers"]) for row in csv.DictReader(table.splitlines())]
    assert rows == [("42", ""), ("", ""), ("42", '[""]')]
    _, done, cut, _ = server.http.get(f"/jobs/{finished.id}/results").text.split("<article")
    assert "<script>" not in done
    assert done.index("&lt;script&gt;41") < done.index(">42<")
    assert ("still thinking" in done, "still thinking" in cut) == (False, True)
    assert "Perhaps" in cut


@pytest.mark.parametrize(
    ("pattern", "choice", "score"), [("^42$", DONE, 1), ("41", DONE, 0), ("^(?!No)", CUT, 0)]
)
def test_a_scorer_sees_the_answer_alone(pattern, choice, score):
    task = Regex(scorer="regex", data="unused", prompt="{{ unused }}", pattern=pattern, chat=True)
    assert task.judge(Question("Six sevens?", ""), [choice]).measures[0][0] == score
