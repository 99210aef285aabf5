from pathlib import Path

import pytest

from batchmill.jobs.cli import flags
from batchmill.jobs.inputs.defaults import read_argument
from batchmill.jobs.paths import cache_folder, expand
from batchmill.jobs.store import open_store


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand("~/jobs") == tmp_path / "jobs"


@pytest.mark.parametrize("name", ["~old.txt", "~$draft"])
def test_a_name_that_only_starts_with_a_tilde_is_that_name(monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("Be brief.")
    assert read_argument(f"@{name}") == "Be brief."
    assert open_store(name).address == str(tmp_path / name)


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [
        ("", "", "/home/me/.cache/batchmill"),
        ("", "/xdg", "/xdg/batchmill"),
        ("~/mine", "/xdg", "/home/me/mine"),
        ("~no.user", "", "~no.user"),
    ],
)
def test_jobs_and_workers_agree_on_the_cache_folder(monkeypatch, chosen, xdg, expected):
    for name, value in ("HOME", "/home/me"), ("BATCHMILL_CACHE", chosen), ("XDG_CACHE_HOME", xdg):
        monkeypatch.setenv(name, value)
    assert cache_folder() == Path(expected)
    assert flags.machine()["kernel_cache"] == f"{expected}/triton"
