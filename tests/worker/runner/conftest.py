import pytest

from batchmill.jobs import Client


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Over a folder, with no Redis. The echo engine's gates are files in `tmp_path`."""
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    return Client(tmp_path / "store")
