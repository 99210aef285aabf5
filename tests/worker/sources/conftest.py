import pytest

from testkit.fixtures import s3, s3_store  # noqa: F401


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
