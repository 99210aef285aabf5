"""Fixtures over `testkit.services`. A conftest.py imports those that its folder needs."""

import sys

import pytest

from testkit.fleet import Fleet
from testkit.proxy import s3_proxy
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
    """The address of an empty store, which the environment now names and gives access to."""
    address = s3.new_store()
    for name, value in (s3.env | {"BATCHMILL_STORE": address}).items():
        monkeypatch.setenv(name, value)
    return address


@pytest.fixture
def fleet(s3, s3_store, redis, tmp_path):
    """No workers yet. Its processes reach S3 through a proxy, and its client directly."""
    with s3_proxy(s3) as proxy, Fleet(s3, s3_store, redis, proxy, tmp_path) as fleet:
        yield fleet
        print(fleet.latest_logs(), file=sys.stderr)  # shown if the test has failed
