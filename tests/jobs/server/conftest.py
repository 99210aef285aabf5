import pytest

from testkit.serving import in_thread


@pytest.fixture
def server(tmp_path):
    """Over a folder, with no key, no Redis and no worker."""
    with in_thread(tmp_path / "store") as caller:
        yield caller
