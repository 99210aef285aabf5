"""The real hub client, against a mock hub."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel
from batchmill.worker.sources import fetch, pin
from testkit.models import edit_config, tiny_model

NAME = "someone/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_cached_model_costs_one_request_to_pin_and_none_to_fetch(hub, model):
    commit = hub.publish(NAME, model)
    assert pin(NAME) == commit
    assert contents(fetch(NAME, commit)) == contents(model)
    hub.requests.clear()
    fetch(NAME, pin(NAME))
    assert pin(f"{NAME}@{commit}") == commit
    assert hub.requests == [("HEAD", "config.json")]


def test_a_branch_that_moves_does_not_move_a_pinned_model(hub, model, tmp_path):
    hub.publish(NAME, model, "refs/pr/1")
    name = f"{NAME}@refs/pr/1"
    pinned = pin(name)
    newer = hub.publish(NAME, tiny_model(tmp_path / "newer", seed=1), "refs/pr/1")
    assert contents(fetch(name, pinned)) == contents(model)
    assert pin(name) == newer


def test_shards_are_found_from_their_index_and_only_when_wanted(hub, model):
    (model / WEIGHTS).rename(model / "part-1.safetensors")
    index = {"weight_map": {"lm_head.weight": "part-1.safetensors"}}
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    expected = contents(model)
    (model / "pytorch_model.bin").write_text("the same weights again")
    commit = hub.publish(NAME, model)
    assert "part-1.safetensors" not in contents(fetch(NAME, commit, weights=False))
    assert contents(fetch(NAME, commit)) == expected


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_is_not_the_models_fault_and_spares_a_cached_model(hub, model, status):
    commit = hub.publish(NAME, model)
    hub.status = status
    for attempt in (lambda: pin(NAME), lambda: fetch(NAME, commit)):
        with pytest.raises(ModelUnavailable, match=f"HTTP {status}"):
            attempt()
    hub.status = None
    fetch(NAME, pin(NAME))
    hub.status = status
    assert contents(fetch(NAME, pin(NAME))) == contents(model)


def test_a_cache_that_another_program_filled_works_offline(hub, model, monkeypatch):
    hub.publish(NAME, model)
    for path in model.iterdir():
        file_download.hf_hub_download(NAME, path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(fetch(NAME, pin(NAME))) == contents(model)
    with pytest.raises(ModelUnavailable, match="offline"):
        pin("someone/else")


@pytest.mark.parametrize(
    ("name", "status", "headers"),
    [
        ("someone/else", None, {}),
        (f"{NAME}@v9", None, {}),
        (NAME, 401, {}),
        (NAME, 403, {"X-Error-Code": "GatedRepo"}),
        (NAME, 403, {"X-Error-Message": "Access to this resource is disabled."}),
        (f"{NAME}@{'0' * 40}", 401, {}),
    ],
)
def test_a_missing_or_forbidden_model_is_not_found(hub, model, name, status, headers):
    hub.publish(NAME, model)
    hub.status, hub.error_headers = status, headers
    with pytest.raises(ModelNotFound, match=name.partition("@")[0]):
        fetch(name, pin(name))


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    ("by_commit", "refused"),
    [(True, ("GET", WEIGHTS)), (True, ("HEAD", WEIGHTS)), (False, ("HEAD", "config.json"))],
)
def test_a_refusal_of_a_model_that_the_hub_has_shown_may_pass(
    hub, model, status, by_commit, refused
):
    commit = hub.publish(NAME, model)
    name = f"{NAME}@{commit}" if by_commit else NAME
    assert pin(name) == commit
    hub.status, hub.affects = status, lambda *request: request == refused
    with pytest.raises(ModelUnavailable, match=f"HTTP {status}"):
        fetch(name, commit)
    hub.status = None
    assert contents(fetch(name, commit)) == contents(model)


def test_a_revoked_token_or_a_proxys_refusal_is_not_the_models_fault(hub, model, monkeypatch):
    hub.publish(NAME, model)
    hub.status = 403
    with pytest.raises(ModelUnavailable, match="HTTP 403"):
        pin(NAME)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    hub.status = 401
    hub.error_headers = {"X-Error-Message": "Invalid credentials in Authorization header"}
    with pytest.raises(ModelUnavailable, match=r"Invalid credentials.*HF_TOKEN"):
        pin(NAME)


def test_a_commit_that_a_mirror_lacks_is_found_once_it_is_there(hub, model):
    commit = hub.publish("other/copy", model)
    with pytest.raises(ModelNotFound, match=commit):
        fetch(NAME, commit)
    hub.publish(NAME, model)
    assert contents(fetch(NAME, commit)) == contents(model)


def test_a_download_cut_short_is_never_taken_for_a_model(hub, model, monkeypatch):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(**vars(time) | {"sleep": id}))
    commit = hub.publish(NAME, model)
    hub.before_sending = lambda name, data: data[:1000] if name == WEIGHTS else data
    for _ in range(2):
        with pytest.raises(ModelUnavailable):
            fetch(NAME, commit)
    hub.before_sending = lambda name, data: data
    assert contents(fetch(NAME, commit)) == contents(model)


def test_a_stalled_download_can_be_given_up(hub, model):
    commit = hub.publish(NAME, model)
    stalled, resume = threading.Event(), threading.Event()

    def stall(name, data):
        if name == WEIGHTS:
            stalled.set()
            resume.wait(60)
        return data

    hub.before_sending = stall
    with pytest.raises(ModelUnavailable, match="stopped waiting"):
        fetch(NAME, commit, give_up=stalled.is_set)
    resume.set()
    assert contents(fetch(NAME, commit)) == contents(model)


def test_a_full_disk_is_not_the_models_fault(hub, model, monkeypatch):
    commit = hub.publish(NAME, model)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(ModelUnavailable, match=rf"{WEIGHTS} .* free"):
        fetch(NAME, commit)


def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub, model):
    hub.publish(NAME, edit_config(model, model_type="gpt2"))
    with pytest.raises(ModelError, match="'gpt2'"):
        fetch(NAME, pin(NAME))
    (model / "config.json").unlink()
    (model / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    hub.publish(NAME, model)
    with pytest.raises(ModelError, match="peft_type IA3"):
        fetch(NAME, pin(NAME))
    assert not [request for request in hub.requests if request[1] == WEIGHTS]


def test_an_unsupported_format_is_refused_before_its_weights_are_fetched(hub, model):
    hub.publish(NAME, edit_config(model, quantization_config={"quant_method": "bitsandbytes"}))
    with pytest.raises(ModelError, match="'bitsandbytes'"):
        fetch(NAME, pin(NAME))
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    hub.publish(NAME, edit_config(model, quantization_config=None))
    with pytest.raises(ModelError, match="W4A8_AWQ"):
        fetch(NAME, pin(NAME))
    assert not [request for request in hub.requests if request[1] == WEIGHTS]


def test_quantizing_twice_is_refused_before_the_weights_are_fetched(hub, model):
    commit = hub.publish(NAME, edit_config(model, quantization_config={"quant_method": "mxfp4"}))
    server = EngineServer(MachineOptions("cpu"), [sys.executable, "-S", "-c", ""])
    with closing(server), pytest.raises(ModelError, match=r"quantized already \(mxfp4\)"):
        server.load(PinnedModel(NAME, commit, "int8"), give_up=lambda: False)
    assert not [request for request in hub.requests if request[1] == WEIGHTS]


def test_validate_refuses_a_format_with_no_weights_and_no_torch(hub, model, tmp_path):
    hub.publish(NAME, edit_config(model, quantization_config={"quant_method": "hqq"}))
    body = {"model": NAME, "prompt": "a"}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "input.jsonl").write_text(json.dumps(line))
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    main = "from batchmill.jobs.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-P", "-c", main, "validate", tmp_path / "input.jsonl"],
        env=os.environ | settings | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "model_load_failed: The quantization method 'hqq'" in result.stdout, result.stderr
    assert {name for method, name in hub.requests if method == "GET"} >= {"config.json"}
    assert not [request for request in hub.requests if request[1] == WEIGHTS]


def test_the_template_for_tools_is_fetched_and_is_part_of_a_folders_revision(hub, model):
    template, before = "additional_chat_templates/tool_use.jinja", pin(str(model))
    (model / template).parent.mkdir()
    (model / template).write_text("for tools")
    assert (fetch(NAME, hub.publish(NAME, model)) / template).read_text() == "for tools"
    assert pin(str(model)) != before
