"""Fixtures over `testkit.services`. A conftest.py imports those that its folder needs."""

import pytest

from testkit.services import redis_server, s3_server

_shared = {}  # a fixture imported by several conftests is several fixtures, but one server will do


@pytest.fixture(scope="session")
def s3(request):
    if "s3" not in _shared:
        running = s3_server()
        _shared["s3"] = running.__enter__()
        request.config.add_cleanup(lambda: running.__exit__(None, None, None))
    return _shared["s3"]


@pytest.fixture
def redis():
    with redis_server() as server:
        yield server


@pytest.fixture
def s3_store(s3, monkeypatch):
    """The address of an empty store, with the AWS settings and BATCHMILL_STORE in the environment."""
    address = s3.new_store()
    for name, value in (s3.env | {"BATCHMILL_STORE": address}).items():
        monkeypatch.setenv(name, value)
    return address
