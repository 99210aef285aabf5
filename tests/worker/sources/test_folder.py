import hashlib
import os
import shutil
import subprocess
import sys

import pytest

from batchmill.worker.errors import ModelError, ModelNotFound
from batchmill.worker.sources import fetch, folder, pin
from testkit.models import tiny_model


def flip_one_bit(path):
    """In place, and with the file's size and modification time kept."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_equal_copies_have_one_revision(tmp_path):
    original = tiny_model(tmp_path / "a")
    copy = shutil.copytree(original, tmp_path / "b @ é", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("Other files do not count.")
    assert fetch(str(copy), pin(str(original))) == copy


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_a_changed_folder_is_never_served(tmp_path, name):
    model = tiny_model(tmp_path / "model")
    revision = pin(str(model))
    flip_one_bit(model / name)
    assert pin(str(model)) != revision
    with pytest.raises(ModelError, match="has changed since"):
        fetch(str(model), revision)


def test_large_files_are_hashed_once_until_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "REMEMBERED_BYTES", 100_000)
    monkeypatch.setattr(folder, "CLOCK_TICK_SECONDS", 0)
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda f, kind: hashed.append(f.name) or file_digest(f, kind)
    )
    model = tiny_model(tmp_path / "model")
    weights = model / "model.safetensors"
    revision = pin(str(model))
    assert pin(str(model)) == revision
    assert hashed.count(str(weights)) == 1

    changed_at = weights.stat().st_ctime_ns
    while weights.stat().st_ctime_ns == changed_at:
        weights.touch()
    flip_one_bit(weights)
    assert pin(str(model)) != revision


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(folder, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(folder, "CLOCK_TICK_SECONDS", 0)
    cache.write_text("a file, not a folder")
    model = tiny_model(tmp_path / "model")
    assert fetch(str(model), pin(str(model))) == model


@pytest.mark.parametrize("name", ["/no/such", "./nothing", "a/b/c", "", "a b", "x\0y", "a/b@../c"])
def test_a_name_that_is_no_folder_and_no_hub_id(name):
    with pytest.raises(ModelNotFound, match="no model folder"):
        pin(name)


def test_a_folder_without_a_model_and_a_file(tmp_path):
    with pytest.raises(ModelNotFound, match=r"no config\.json"):
        pin(str(tmp_path))
    with pytest.raises(ModelError, match="is a file"):
        pin(str(tiny_model(tmp_path) / "model.safetensors"))


def test_a_folder_needs_no_heavy_import(tmp_path):
    script = (
        "import sys; from batchmill.worker.sources import fetch, pin\n"
        "fetch(sys.argv[1], pin(sys.argv[1]))\n"
        "assert not {'torch', 'boto3', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", script, tiny_model(tmp_path)], check=True)
