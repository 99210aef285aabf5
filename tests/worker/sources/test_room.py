"""A download leaves the disk some room."""

import shutil
from types import SimpleNamespace

import pytest

from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.sources.cache import make_room

MB = 1 << 20


@pytest.mark.parametrize(
    ("size", "percent", "spare"),
    [
        (5000, "", 1024),
        (200, "", 200),
        (5000, "17", 17_000),
        (200, "17", 17_000),
        (5000, "1", 1024),
    ],
)
def test_a_file_fits_only_with_room_to_spare(tmp_path, monkeypatch, size, percent, spare):
    disk = SimpleNamespace(total=100_000 * MB, free=(size + spare) * MB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    monkeypatch.setenv("BATCHMILL_MIN_FREE_PERCENT", percent)
    make_room(tmp_path, "weights", size * MB)
    disk.free -= 1
    with pytest.raises(ModelUnavailable, match=f"needs {size} MB and must leave {spare} MB"):
        make_room(tmp_path, "weights", size * MB)


@pytest.mark.parametrize("text", ["15%", "-1", "100"])
def test_a_bad_percentage_is_named_and_fails_no_line(tmp_path, monkeypatch, text):
    monkeypatch.setenv("BATCHMILL_MIN_FREE_PERCENT", text)
    with pytest.raises(ModelUnavailable, match="BATCHMILL_MIN_FREE_PERCENT must be"):
        make_room(tmp_path, "weights", 1)
