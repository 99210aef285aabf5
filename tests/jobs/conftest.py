import pytest

from batchmill.jobs import Client
from testkit.fixtures import fleet, redis, s3, s3_store  # noqa: F401
from testkit.webhooks import receiver  # noqa: F401


@pytest.fixture
def client(tmp_path):
    """Over a folder, with no Redis."""
    return Client(tmp_path / "store")
