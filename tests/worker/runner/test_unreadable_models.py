"""A model's file that cannot be read, or makes no sense, costs that model and never the worker."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from batchmill.worker import sources
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.supervision.supervisor import Supervisor
from testkit.echo import EchoServer
from testkit.fleet import codes, prompts
from testkit.models import tiny_model
from testkit.running import hand_back_reason, run_to_end, running

NO_ENGINE = [sys.executable, "-S", "-c", ""]  # these faults are met before an engine is needed
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("sound"))


@pytest.fixture
def model(sound, tmp_path, monkeypatch):
    """As in a hub's cache, whose files are not read before they are used."""
    folder = Path(shutil.copytree(sound, tmp_path / "model"))
    monkeypatch.setattr(sources, "pin", lambda name: "commit")
    monkeypatch.setattr(sources, "fetch", lambda *_, **__: folder)
    return folder


def make_unreadable(path):
    """Even for root: this is a regular file, whose first byte gives an I/O error."""
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to("/proc/self/mem")


@linux
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
    ],
)
def test_an_unreadable_file_hands_the_shard_back(client, model, name):
    make_unreadable(model / name)
    job = client.submit([{"model": "a/b", "messages": [{"role": "user", "content": "Hi"}]}])
    with running(client, EngineServer(MachineOptions("cpu"), NO_ENGINE)) as until:
        until(lambda: hand_back_reason(client, job) or client.status(job).is_finished)
    manifest = client.status(job)
    assert name in manifest.waiting_reason and manifest.request_counts.failed == 0


@linux
def test_a_file_that_the_engine_cannot_read_is_not_the_models_fault(model):
    make_unreadable(model / "tokenizer.json")
    supervisor = Supervisor(hang_seconds=60)
    with pytest.raises(ModelUnavailable, match=r"tokenizer\.json"):
        supervisor.load(Load(model, MachineOptions("cpu")), give_up=lambda: False)
    supervisor.close()


PANICKING = {"type": "Precompiled", "precompiled_charsmap": None}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tokenizer.json", lambda old: json.dumps(json.loads(old) | {"normalizer": PANICKING})),
        ("tokenizer_config.json", lambda old: "[" * 100_000),
        ("tokenizer_config.json", lambda old: '{"bos_token": "\\ud800"}'),
    ],
    ids=["panic", "nesting", "surrogate"],
)
def test_a_senseless_file_fails_the_models_lines(client, model, name, damage):
    (model / name).write_text(damage((model / name).read_text()))
    job = client.submit(prompts(1, model="a/b"))
    (record,) = run_to_end(client, EngineServer(MachineOptions("cpu"), NO_ENGINE), job)
    assert record["error"]["code"] == "model_load_failed"
    assert "tokenizer" in record["error"]["message"]


class Surprised(EchoServer):
    def pin(self, name):
        if name == "denied":
            raise PermissionError(13, "Permission denied", "weights")
        return super().pin(name)

    def load(self, model, give_up):
        if model.name == "odd":
            raise KeyError("vocab")
        return super().load(model, give_up)


def test_no_error_in_loading_one_model_stops_the_other_jobs(client):
    denied, odd, good = (client.submit(prompts(1, model=it)) for it in ("denied", "odd", "echo"))
    with running(client, Surprised()) as until:
        until(lambda: client.status(odd).is_finished and client.status(good).is_finished)
        until(lambda: "Permission denied" in (client.status(denied).waiting_reason or ""))
    assert codes(list(client.results(odd))) == {1: "model_load_failed"}
    assert codes(list(client.results(good))) == {}


def test_a_job_that_a_later_release_has_touched_is_handed_back(client):
    class Overtaken(EchoServer):
        def pin(self, name):
            if name == "newer":
                (state,) = Path(client.store.address).glob(f"jobs/{newer}/work/*/state.json")
                state.write_text('{"format": 99}')
            return super().pin(name)

    newer, good = (client.submit(prompts(1, model=it)) for it in ("newer", "echo"))
    assert codes(run_to_end(client, Overtaken(), good)) == {}
