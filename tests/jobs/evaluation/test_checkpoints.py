"""Which folders a pattern finds, and which of them are whole: on disk and in S3."""

import json
import os
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.jobs.evaluation import natural_key
from batchmill.jobs.evaluation.checkpoints import folders, wholeness
from batchmill.jobs.evaluation.checkpoints.wholeness import Contents
from batchmill.jobs.evaluation.suites.models import Checkpoint
from batchmill.jobs.evaluation.suites.suite import load_suite
from testkit.adapters import plain_adapter
from testkit.evaluating import DOUBLING, write_suite
from testkit.models import tiny_model


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """Writes files by name under a fresh root, and gives that root."""
    s3 = request.param == "s3" and request.getfixturevalue("s3")
    if s3:
        request.getfixturevalue("s3_store")
    root = s3.new_store() if s3 else str(tmp_path / "root")

    def write(files):
        for name, data in files.items():
            if s3:
                s3.put(f"{root}/{name}", data)
            else:
                (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        return root

    return write


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """The files of each kind of checkpoint, without those that a model can do without."""
    root = tmp_path_factory.mktemp("kinds")
    for name in ("single", "sharded", "pickled"):
        folder = tiny_model(root / name)
        (folder / "generation_config.json").unlink()
        (folder / "tokenizer_config.json").unlink()
    tensors = load_file(root / "single/model.safetensors")
    (root / "sharded/model.safetensors").unlink()
    (root / "pickled/model.safetensors").unlink()
    torch.save(tensors, root / "pickled/pytorch_model.bin")
    shards = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: tensors[name] for name in tensors if shards[name] == shard}
        save_file(part, root / "sharded" / shard)
    (root / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    plain_adapter(root / "adapter", "base")
    return {it.name: {f.name: f.read_bytes() for f in it.iterdir()} for it in root.iterdir()}


@pytest.fixture
def tree(place):
    return folders.tree_of(f"{place({})}/*")


@pytest.fixture
def lack(tree):
    def lack(address, has_base=False, chats=False, settle=None):
        return Contents(tree, address).lack(has_base, chats, settle)

    return lack


@pytest.fixture
def wait(monkeypatch):
    def wait(seconds):
        monkeypatch.setattr(wholeness, "time", SimpleNamespace(time=lambda: time.time() + seconds))

    return wait


@pytest.mark.parametrize("kind", ["single", "sharded", "pickled", "adapter"])
def test_a_checkpoint_is_whole_only_with_every_byte_of_every_file(place, lack, kinds, kind):
    files = kinds[kind]
    for name, data in files.items():
        others = {other: files[other] for other in files if other != name}
        root = place({f"{name}/{other}": content for other, content in others.items()})
        assert lack(f"{root}/{name}")
        for size in (0, len(data) // 2, len(data) - 1):
            place({f"{name}/{name}": data[:size]})
            assert lack(f"{root}/{name}") == f"{name} is cut short"
        place({f"{name}/{name}": data, f"{name}/optimizer.bin": b"P"})
        assert lack(f"{root}/{name}") is None


def test_a_base_lends_the_tokenizer_and_the_chat_template(place, lack, kinds):
    files = dict(kinds["single"])
    tokenizer = files.pop("tokenizer.json")
    root = place(files)
    assert "no tokenizer.json; 'base'" in lack(root)
    assert lack(root, has_base=True, chats=True) is None
    place({"tokenizer.json": tokenizer})
    assert "no chat template" in lack(root, chats=True)
    place({"tokenizer_config.json": b'{"chat_template": "x"}'})
    assert lack(root, chats=True) is None
    place({"chat_template.jinja": b""})
    assert lack(root, has_base=True, chats=True) == "chat_template.jinja is cut short"


def test_settle_waits_until_no_file_has_changed_for_that_long(place, lack, kinds, wait):
    root = place(kinds["adapter"])
    assert "changed in the last 60 seconds" in lack(root, settle=60)
    wait(62)
    assert lack(root, settle=60) is None


@pytest.mark.parametrize("place", ["disk"], indirect=True)
def test_a_file_whose_length_was_set_first_is_whole_once_it_is_filled(place, lack, kinds, wait):
    weights = kinds["single"]["model.safetensors"]
    root = place(kinds["single"] | {"model.safetensors": weights[: len(weights) // 2]})
    os.truncate(f"{root}/model.safetensors", len(weights))
    assert lack(root) == "model.safetensors is still being written"
    wait(601)
    assert lack(root) is None
    wait(0)
    assert lack(place(kinds["single"])) is None


def test_a_pattern_finds_folders_level_by_level(place, tree):
    names = ["a/c-10/hf", "a/c-9/hf", "b/c-1/hf", "a/.c-2/hf", "a/logs/c-3/hf", "a/c é+4/hf"]
    root = place({f"{name}/config.json": b"{}" for name in names} | {"a/c-5": b"a file"})

    def found(pattern):
        addresses = folders.matching(tree, f"{root}/{pattern}")
        assert all(folders.is_match(address, f"{root}/{pattern}") for address in addresses)
        return [it.removeprefix(f"{root}/") for it in sorted(addresses, key=natural_key)]

    assert found("a/c-*") == ["a/c-9", "a/c-10"]
    assert found("*/c-?/hf") == ["a/c-9/hf", "b/c-1/hf"]
    assert found("a/*[24]") == ["a/c é+4"]
    assert found("none/c-*") == []


def test_wildcards_in_the_suites_own_folder_are_only_letters(tmp_path):
    (tmp_path / "[a]*/c-1").mkdir(parents=True)
    text = DOUBLING.replace('model = "some/model"', "each = 'c-*/'")
    pattern = load_suite(write_suite(tmp_path / "[a]*", text)).models["main"].each
    assert folders.matching(folders.tree_of(pattern), pattern) == [f"{tmp_path}/[a]*/c-1"]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-500", 500),
        ("epoch=3-step=0120-loss0.35", 120),
        ("iter_0007000/hf16", 7000),
        ("v2-40", 40),
        ("final", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_step_is_read_from_the_name(name, step):
    checkpoint = Checkpoint.at("s3://b/step7/*", f"s3://b/step7/{name}")
    assert (checkpoint.name, checkpoint.step) == (name, step)
