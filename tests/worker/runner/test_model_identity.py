"""One checkpoint, loaded in two ways by one job. The sound one must not vouch for the other."""

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.records import Problem
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.lease import Lease
from batchmill.jobs.state.model_identity import has_results
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelError
from testkit import evaluating
from testkit.echo import EchoServer
from testkit.fleet import codes, prompts
from testkit.running import hand_back_reason, run_to_end, running

SOUND_LINES = 5
TWINS = pytest.mark.parametrize(
    ("sound", "faulty"),
    [
        ({}, {"quantize": "int4"}),
        ({"quantize": "int8"}, {}),
        ({}, {"dtype": "float16"}),
        ({"dtype": "bfloat16"}, {}),
        ({"revision": "first"}, {"revision": "second"}),
        ({}, {"kv_dtype": "int8"}),
        ({"quantize": "fp8"}, {}),
    ],
    ids=["int4", "as stored", "float16", "its own dtype", "revision", "cache", "fp8"],
)


class Twins(EchoServer):
    def __init__(self, faulty, fault):
        super().__init__()
        self._faulty = {"revision": "first", "quantize": None, "dtype": None, "kv_dtype": None}
        self._faulty |= faulty
        self._fault = fault
        self._is_faulty = False

    def load(self, model, give_up):
        self._is_faulty = all(getattr(model, name) == it for name, it in self._faulty.items())
        if self._is_faulty and self._fault == "deadly":
            raise SystemExit("The worker loaded the model that kills it.")
        if self._is_faulty and self._fault == "broken":
            raise ModelError("The weights are damaged.")
        return super().load(model, give_up)

    def poll(self, timeout):
        answers, failure = super().poll(timeout), RequestFailed("non_finite_logits", "NaN.")
        return [it._replace(outcome=failure) if self._is_faulty else it for it in answers]


def submit(client, sound, faulty, lines, **options):
    """Shard 0 is the sound model's, and the others are the faulty one's."""
    requests = prompts(SOUND_LINES + lines, model="faulty")
    for request in requests[:SOUND_LINES]:
        request["model"] = "sound"
    aliases = {"sound": {"model": "echo", **sound}, "faulty": {"model": "echo", **faulty}}
    return client.submit(requests, options=JobOptions(aliases=aliases, **options))


def claim(client, job, shard, seconds):
    assert Lease.claim(client.store, catalog.load(client.store, job), shard, "other", seconds)


@TWINS
def test_one_that_fails_every_line_is_stopped_early(client, monkeypatch, sound, faulty):
    monkeypatch.setenv("ECHO_ROOM", "8")
    job = submit(client, sound, faulty, lines=200, shard_size=200)
    run_to_end(client, Twins(faulty, "nan"), job)
    manifest = client.status(job)
    assert manifest.request_counts.completed == SOUND_LINES
    assert manifest.error_counts == {"non_finite_logits": 16, "batch_aborted": 184}
    (halted,) = manifest.halted_models
    assert halted.model_dump(exclude={"model", "code", "message"}, exclude_none=True) == faulty


@TWINS
def test_one_that_kills_workers_is_stopped(client, sound, faulty):
    job = submit(client, sound, faulty, lines=3)
    for _ in range(12):
        claim(client, job, shard=1, seconds=0)
    records = run_to_end(client, Twins(faulty, "deadly"), job)
    assert codes(records) == dict.fromkeys([6, 7, 8], "batch_aborted")


def test_one_that_does_not_load_fails_though_another_worker_is_at_the_job(client):
    job = submit(client, {}, {"quantize": "int4"}, lines=10, shard_size=5)
    claim(client, job, shard=2, seconds=600)
    with running(client, Twins({"quantize": "int4"}, "broken")) as until:
        until(lambda: client.status(job).halted_models or hand_back_reason(client, job))
    assert [it.code for it in client.status(job).halted_models] == ["model_load_failed"]


def test_a_checkpoint_s_own_fp8_is_not_taken_for_the_option(client):
    job = submit(client, {"model": "echo-FP8"}, {"model": "echo-FP8", "quantize": "fp8"}, lines=3)
    run_to_end(client, Twins({"quantize": "fp8"}, "broken"), job)
    stored = catalog.load(client.store, job)
    state = transitions.read_state(client.store, stored)
    assert [it.quantization for it in client.status(job).provenance] == ["fp8"]
    assert [has_results(stored, state, state.ending.tally, n) for n in (0, 1)] == [True, False]


def test_an_8_bit_cache_is_in_the_fingerprint_and_the_provenance_only_where_it_is_used(client):
    job = submit(client, {}, {"kv_dtype": "int8"}, lines=3)
    records = run_to_end(client, EchoServer(), job)
    plain, small = (records[n]["response"]["body"]["system_fingerprint"] for n in (0, -1))
    entries = {it.system_fingerprint: it.model_dump() for it in client.status(job).provenance}
    assert (entries[plain]["lines"], entries[small]["lines"]) == (SOUND_LINES, 3)
    assert entries[small]["kv_dtype"] == "int8"
    assert not entries[plain].keys() & {"kv_dtype", "quantized_at_load"}


@pytest.mark.parametrize(("key", "value"), [("quantize", "int4"), ("kv_dtype", "int8")])
def test_a_report_blames_only_the_one_that_was_stopped(client, tmp_path, key, value):
    twin = f"[models.small]\nmodel = 'some/model'\n{key} = '{value}'"
    run = evaluating.submit(client, evaluating.write_suite(tmp_path, evaluating.DOUBLING + twin))
    evaluating.answer_job(client, run, evaluating.doubler(failing=[0]))
    job, problem = catalog.load(client.store, run), Problem("batch_aborted", "It gave NaN.")
    assert [(it.name, getattr(it, key)) for it in job.models] == [
        ("some/model", q) for q in (None, value)
    ]
    transitions.halt_model(client.store, job, 1, problem)
    evaluating.tick(client)
    report = runs.report(client.store, run)
    assert getattr(report.models["small"], key) == value
    blamed = [it for it in report.reasons if problem.message in it]
    assert blamed == ["models.small.model: It gave NaN."]


def test_a_retry_keeps_the_revision_only_of_the_one_that_answered(client, tmp_path):
    job = submit(client, {}, {"quantize": "int4"}, lines=3)
    for _ in range(12):
        claim(client, job, shard=1, seconds=0)
    stored = catalog.load(client.store, job)
    transitions.pin_revision(client.store, stored, 1, "first")
    run_to_end(client, Twins({"quantize": "int4"}, "deadly"), job)

    (tmp_path / "revision").write_text("mended")
    again = client.retry(job)
    assert codes(run_to_end(client, EchoServer(), again)) == {}
    revisions = {it.quantization: it.revision for it in client.status(again).provenance}
    assert revisions == {None: "first", "int4": "mended"}
