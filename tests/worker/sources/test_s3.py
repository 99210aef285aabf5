"""Models in a real S3 server."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from batchmill.worker.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.sources import fetch, pin
from testkit.models import tiny_model
from testkit.proxy import Refusal, s3_proxy

WEIGHTS = "model.safetensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture
def model(tmp_path):
    return contents(tiny_model(tmp_path / "model"))


@pytest.fixture
def name(s3, s3_store, model):
    for file, data in model.items():
        s3.put(f"{s3_store}/my model/{file}", data)
    s3.put(f"{s3_store}/my model/checkpoint-1/{WEIGHTS}", b"not part of it")
    s3.put(f"{s3_store}/my model 2/config.json", b"nor is this")
    return f"{s3_store}/my model"


@pytest.fixture
def after_download(monkeypatch):
    """Sets what happens to the weights' draft once the client has written it."""
    from boto3.s3.transfer import S3Transfer

    download, hooks = S3Transfer.download_file, []

    def hooked(self, bucket, key, filename, **options):
        download(self, bucket, key, filename, **options)
        if key.endswith(WEIGHTS) and hooks:
            hooks.pop()(filename)

    monkeypatch.setattr(S3Transfer, "download_file", hooked)
    return hooks.append


def cut_off_s3(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "no address")


def test_a_model_is_fetched_once_and_then_needs_no_server(name, model, monkeypatch):
    revision = pin(name)
    assert pin(f"{name}/") == revision
    assert WEIGHTS not in contents(fetch(name, revision, weights=False))
    assert contents(fetch(name, revision)) == model
    cut_off_s3(monkeypatch)
    assert contents(fetch(name, revision)) == model
    with pytest.raises(ModelUnavailable):
        pin(name)


def test_workers_may_share_a_cache(name, model):
    with ThreadPoolExecutor(3) as pool:
        fetched = pool.map(lambda revision: contents(fetch(name, revision)), [pin(name)] * 3)
        assert list(fetched) == [model] * 3


@pytest.mark.parametrize("begun", [False, True])
def test_a_model_that_changed_is_never_served(s3, name, model, begun):
    revision = pin(name)
    if begun:
        fetch(name, revision, weights=False)
    newer = model[WEIGHTS][:-1] + b"!"
    s3.put(f"{name}/{WEIGHTS}", newer)
    with pytest.raises(ModelError, match="has changed since"):
        fetch(name, revision)
    assert contents(fetch(name, pin(name)))[WEIGHTS] == newer


def test_a_trainers_state_may_arrive_after_the_pin(s3, name, model):
    s3.put(f"{name}/training_args.bin", b"early")
    revision = pin(name)
    s3.put(f"{name}/optimizer.bin", b"late")
    assert contents(fetch(name, revision)) == model


def test_a_download_cut_short_is_never_taken_for_a_model(name, model, after_download):
    revision = pin(name)
    after_download(lambda draft: os.truncate(draft, 1000))
    with pytest.raises(ModelUnavailable, match="cut short"):
        fetch(name, revision)
    assert WEIGHTS not in contents(fetch(name, revision, weights=False))
    assert contents(fetch(name, revision)) == model


def test_what_a_killed_worker_left_is_cleared_away(name, model):
    revision = pin(name)
    folder = fetch(name, revision)
    os.truncate(folder / WEIGHTS, 1000)
    leftover = folder / f".{WEIGHTS}.part.1a2b"
    leftover.write_bytes(model[WEIGHTS][:500])
    assert contents(fetch(name, revision)) == model
    assert not leftover.exists()


def test_a_full_disk_is_not_the_models_fault(name, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(ModelUnavailable, match="free"):
        fetch(name, pin(name))


def test_wrong_keys_are_not_the_models_fault(name, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ModelUnavailable, match="Signature"):
        pin(name)


def test_a_denial_fails_only_a_model_that_nobody_has_pinned(s3, name, model, monkeypatch):
    revision = pin(name)
    with s3_proxy(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.rule = lambda _: Refusal(403, "AccessDenied", "An explicit deny")
        with pytest.raises(ModelNotFound, match="An explicit deny"):
            pin(name)
        with pytest.raises(ModelUnavailable, match="An explicit deny"):
            fetch(name, revision)
        proxy.heal()
        assert contents(fetch(name, revision)) == model


@pytest.mark.parametrize(
    "address", ["{store}/nothing", "s3://no-such-bucket/m", "s3://", "s3://a b"]
)
def test_a_missing_model_is_not_found(s3_store, address):
    with pytest.raises(ModelNotFound):
        pin(address.format(store=s3_store))


def test_the_template_for_tools_is_fetched_and_is_part_of_the_revision(s3, name):
    template, before = "additional_chat_templates/tool_use.jinja", pin(name)
    s3.put(f"{name}/{template}", b"for tools")
    assert pin(name) != before
    assert (fetch(name, pin(name)) / template).read_text() == "for tools"
