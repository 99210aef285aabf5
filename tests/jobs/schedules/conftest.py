from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from batchmill.jobs.schedules import editing, firing
from batchmill.jobs.store import claim
from testkit.webhooks import hooked, receiver  # noqa: F401


@pytest.fixture
def clock(monkeypatch):
    """Sets the time that schedules see in this process: `clock("01-31 02:00")`, UTC, in 2020."""

    def set_to(text):
        now = datetime.fromisoformat(f"2020-{text}").replace(tzinfo=UTC).timestamp()
        for module in (editing, firing, claim):
            monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: now))

    set_to("01-01 00:00")
    return set_to
