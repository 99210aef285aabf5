import pytest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The test's folder is also the echo engine's hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("os.fsync", lambda _: None)
