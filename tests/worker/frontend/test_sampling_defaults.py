"""A model's own sampling defaults, and the warning when they go unused."""

import json

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.inputs import GoodLine
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.entrypoints.validate import count_tokens
from batchmill.worker.serving.engine_server import EngineServer
from testkit.asking import HELLO, TODAY, Puppet, request_for
from testkit.models import tiny_model
from testkit.reading import check
from testkit.running import running
from testkit.serving import in_thread

OWN = {"sampling_defaults": "model"}


def recommending(folder, **config):
    model = tiny_model(folder)
    (model / "generation_config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    config = {"temperature": 0.6, "top_k": 20, "top_p": 1.0, "do_sample": True}
    return Puppet(recommending(tmp_path_factory.mktemp("tuned"), **config))


@pytest.mark.parametrize("body", [HELLO, {"prompt": "a"}, {"input": "a"}])
def test_they_fill_only_the_gaps_and_only_when_asked(tuned, body):
    def settings(**fields):
        sampling = tuned.engine_request(body | fields).sampling
        return sampling.temperature, sampling.top_k

    assert settings() == settings(sampling_defaults="openai") == (1, 0)
    assert settings(**OWN) == settings(**OWN, temperature=None) == (0.6, 20)
    assert settings(**OWN, temperature=1) == (1, 20)
    assert "(temperature 0.6, top_k 20)" in tuned.frontend.notice(request_for(body))


@pytest.mark.parametrize(
    "fields",
    [OWN, {"sampling_defaults": "openai"}, {"temperature": 0}, {"temperature": 1, "top_k": 5}],
)
def test_no_warning_if_they_would_change_nothing_or_the_request_has_chosen(tuned, fields):
    assert tuned.frontend.notice(request_for(HELLO | fields)) is None


def test_a_bad_value_fails_only_the_lines_that_would_take_it(tmp_path):
    model = Puppet(recommending(tmp_path, top_p="most", do_sample=False))
    with pytest.raises(RequestFailed, match=r"generation_config\.json, 'top_p' should"):
        model.prepare(HELLO | OWN)
    assert model.engine_request(HELLO).sampling.temperature == 1
    assert model.engine_request(HELLO | OWN | {"top_p": 1}).sampling.temperature == 0


def test_a_job_warns_of_them_or_takes_them(tmp_path):
    model = str(recommending(tmp_path / "model", top_k=1))
    body = {"model": "one", "prompt": "The tide", "n": 3, "max_tokens": 6, "temperature": None}
    with in_thread(tmp_path / "store", aliases=[f"one={model}"]) as server:
        client, content = server.client, json.dumps(body).encode()
        jobs = [server.create(content, extra_body=extra).id for extra in ({}, OWN)]
        engine = EngineServer(MachineOptions(device="cpu", threads=1, kv_cache_mb=16))
        with running(client, engine) as until:
            until(lambda: all(client.status(job).is_finished for job in jobs))

    def distinct(job):
        (record,) = client.results(job)
        return len({choice["text"] for choice in record["response"]["body"]["choices"]})

    assert list(map(distinct, jobs)) == [3, 1]
    (warning,), none = (client.status(job).warnings for job in jobs)
    assert "(top_k 1)" in warning and "--sampling-defaults model" in warning and none == []

    for source, count in (("openai", 1), ("model", 0)):
        line = check(body, model=model, sampling_defaults=source)
        assert isinstance(line, GoodLine)
        (totals,) = count_tokens([line, line], TODAY, JobOptions()).models
        assert len(totals.warnings) == count
