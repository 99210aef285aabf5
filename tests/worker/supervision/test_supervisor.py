"""The search for a culprit, in cases too many to try on a real engine."""

import sys
import time
from pathlib import Path

import pytest

from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.supervision.supervisor import Supervisor

TOY_ENGINE = [sys.executable, "-P", str(Path(__file__).with_name("toy_engine.py"))]


@pytest.fixture
def supervise(tmp_path):
    supervisors = []

    def supervise(words, hang_seconds=60):
        supervisors.append(supervisor := Supervisor(hang_seconds, TOY_ENGINE))
        supervisor.load(Load(tmp_path, MachineOptions()), give_up=lambda: False)
        for key, word in enumerate(words):
            supervisor.add(key, EngineRequest([word], 1))
        return supervisor

    yield supervise
    for supervisor in supervisors:
        supervisor.close()


def failures_among(supervisor, count):
    """Waits for this many outcomes, each of another key. Returns the failures' codes."""
    outcomes, deadline = [], time.monotonic() + 300
    while len(outcomes) < count:
        assert time.monotonic() < deadline
        outcomes += supervisor.poll(1)
    assert len(dict(outcomes + supervisor.poll(0))) == len(outcomes) == count
    assert all(o.tokens == [key] for key, o in outcomes if not isinstance(o, Exception))
    return {key: outcome.code for key, outcome in outcomes if isinstance(outcome, Exception)}


@pytest.mark.parametrize(
    "culprits",
    [{0: "crash", 1: "crash", 99: "crash"}, {57: "crash on arrival", 58: "crash"}],
    ids=["several", "on arrival"],
)
def test_only_the_culprits_fail(supervise, culprits):
    supervisor = supervise([culprits.get(key, "fine") for key in range(100)])
    assert failures_among(supervisor, 100) == dict.fromkeys(culprits, "engine_crashed")


def test_requests_that_crash_only_together_are_run_apart(supervise):
    assert failures_among(supervise(["flint", "steel"] * 6), 12) == {}


def test_a_culprit_cancelled_on_trial_convicts_nobody_else(supervise, tmp_path):
    supervisor = supervise(["wait for company", "hang"], hang_seconds=3)
    for _ in ("in its batch", "alone"):
        while not (tmp_path / "hangs").exists():
            assert supervisor.poll(0.01) == []
        (tmp_path / "hangs").unlink()
    supervisor.cancel(1)
    supervisor.cancel(1)
    assert failures_among(supervisor, 1) == {}


@pytest.mark.parametrize(
    ("mishap", "complaint"),
    [("crashes in loading", "crashed while loading"), ("has other kernels", "other kernels")],
)
def test_an_engine_that_cannot_come_back_blames_no_request(supervise, tmp_path, mishap, complaint):
    supervisor = supervise([])
    (tmp_path / mishap).touch()
    supervisor.add(0, EngineRequest(["crash"], 1))
    with pytest.raises(ModelUnavailable, match=complaint):
        failures_among(supervisor, 1)


def test_a_crash_in_the_first_load_is_the_models_fault(supervise, tmp_path):
    (tmp_path / "crashes in loading").touch()
    with pytest.raises(ModelError, match="exit status 9"):
        supervise([])
