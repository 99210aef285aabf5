"""`Client.local`: jobs with no worker, and what is left when it ends, however it ends."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from pydantic import BaseModel

from batchmill.jobs import BatchmillError, Client, JobOptions, launch
from testkit import echo
from testkit.models import tiny_model
from testkit.services import eventually

ECHO = JobOptions(model="echo")
ECHO_RUNNER = (*echo.COMMAND, "--as-runner")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder for temporary stores, which each test must leave empty."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    before = set(psutil.Process().children(recursive=True))
    yield folder
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(folder.iterdir())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "LOCAL_RUNNER", ECHO_RUNNER)
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    monkeypatch.setenv("BATCHMILL_CHECKPOINT_SECONDS", "0.1")
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "3")
    return tmp_path


def codes(records):
    return [record["error"] and record["error"]["code"] for record in records]


def texts(records):
    return [it["response"]["body"]["choices"][0]["message"]["content"] for it in records]


def processes(module, parent=None):
    children = (parent or psutil.Process()).children(recursive=True)
    return [it for it in children if it.status() != "zombie" and module in it.cmdline()]


def is_gone(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


class Verdict(BaseModel):
    ok: bool


def test_the_model_stays_loaded_and_a_dead_engine_is_replaced(tmp_path):
    model = str(tiny_model(tmp_path / "model"))
    options = JobOptions(model=model, set={"max_tokens": 4})
    with Client.local(device="cpu", threads=1) as client:
        prompts = ["Tell me about " + "the sea and " * 10, "Hello"]
        first = client.run(prompts, options=options)
        (engine,) = processes("batchmill.worker.engine")
        again = client.run(prompts, options=options)
        assert processes("batchmill.worker.engine") == [engine]
        # Only the engine that had computed the prompt can have it in its cache.
        usages = [records[0]["response"]["body"]["usage"] for records in (first, again)]
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        assert cached[0] < cached[1] == usages[1]["prompt_tokens"] - 1

        asks = JobOptions(model=model, set={"response_format": Verdict, "max_tokens": 200})
        Verdict.model_validate_json(texts(client.run(["Is it?"], options=asks))[0])

        engine.kill()
        assert texts(client.run(prompts, options=options)) == texts(first) == texts(again)
        (engine,) = processes("batchmill.worker.engine")
    assert is_gone(engine)
    with pytest.raises(BatchmillError, match="closed"):
        client.run(prompts, options=options)


def test_jobs_run_in_the_background_on_any_queue_and_can_be_cancelled(hub, monkeypatch, caplog):
    monkeypatch.setenv("BATCHMILL_REDIS", "redis://127.0.0.1:1/0")
    monkeypatch.setenv("BATCHMILL_STORE", str(hub / "fleet"))
    with Client.local() as client:
        slow = client.submit(["a", "!gate go"], options=ECHO)
        eventually(lambda: client.status(slow).request_counts.completed)
        assert codes(client.run(["b"], options=ECHO)) == [None]
        with pytest.raises(TimeoutError) as timeout:
            client.wait(slow, timeout=0.1)
        assert "worker" not in str(timeout.value) + caplog.text
        client.cancel(slow)
        assert client.wait(slow).status == "cancelled"
        assert codes(client.results(slow)) == [None, "batch_cancelled"]

        doomed = client.submit(["!gate never"], options=ECHO)
        eventually(lambda: client.status(doomed).timing.started_at)
        client.delete(doomed)
        (hub / "go").touch()
        retried = client.retry(slow)
        other = client.run(["c"], options=JobOptions(model="other", queue="urgent"))
        assert client.wait(retried).request_counts.completed == 2
        assert codes(other) == [None]
    assert not (hub / "fleet").exists()


def test_no_failure_leaves_a_call_waiting(hub, caplog):
    with Client.local() as client:
        assert codes(client.run(["a"], options=JobOptions(model="missing"))) == ["model_not_found"]
        assert "There is no model 'missing'." in caplog.text

        (hub / "down").touch()
        (record,) = client.run(["a"], id="outage", options=ECHO)
        assert record["error"]["message"] == "The model hub cannot be reached."
        (hub / "down").unlink()
        assert client.wait(client.retry("outage")).request_counts.completed == 1

        (runner,) = processes("--as-runner")
        runner.kill()
        job = client.submit(["a", "!gate go"], options=ECHO)
        eventually(lambda: client.status(job).request_counts.completed)
        (runner,) = processes("--as-runner")
        runner.terminate()
        eventually(lambda: is_gone(runner))
        (hub / "go").touch()
        assert client.wait(job).request_counts.completed == 2


def test_a_runner_that_cannot_start_fails_the_job(monkeypatch):
    monkeypatch.setattr(launch, "LOCAL_RUNNER", ("false",))
    with Client.local() as client:
        (record,) = client.run(["a"], options=ECHO)
    assert record["error"]["message"] == "The runner keeps stopping (exit status 1)."


def test_a_client_that_is_dropped_ends_once_its_results_are_read(hub, temporary):
    client = Client.local()
    job = client.wait(client.submit(["a", "b"], options=ECHO)).id
    records = client.results(job)
    del client
    gc.collect()
    assert codes(records) == [None, None]
    del records
    gc.collect()


NOTEBOOK = f"""
import os, sys, threading
from batchmill.jobs import Client, JobOptions, launch

launch.LOCAL_RUNNER = {ECHO_RUNNER!r}
client, options = Client.local(), JobOptions(model="echo")
if not os.fork():
    sys.exit()
os.wait()

def say(manifest):
    if manifest.request_counts.completed:
        print("running", flush=True)

try:
    client.run(["a", "!gate never"], id="first", options=options, on_progress=say)
except KeyboardInterrupt:
    status = client.wait("first").status
print(status, client.run(["b"], options=options)[0]["error"], flush=True)
input()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_notebook_goes_on_after_ctrl_c_and_leaves_nothing(hub, temporary, is_killed):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, env = [sys.executable, "-P", "-c", NOTEBOOK], os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, env=env, process_group=0, **streams) as notebook:
        assert notebook.stdout.readline() == "running\n"
        (runner,) = processes("--as-runner", psutil.Process(notebook.pid))
        os.killpg(notebook.pid, signal.SIGINT)
        assert next(line for line in notebook.stdout if line != "running\n") == "cancelled None\n"
        assert not is_gone(runner) and len(list(Path(temporary).iterdir())) == 1
        notebook.kill() if is_killed else notebook.communicate("\n")
    eventually(lambda: is_gone(runner))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "no machine option 'thread'"),
        ({"model": "x"}, "belong in JobOptions"),
        ({"threads": 0}, "--threads must be a positive integer, not 0"),
        ({"kv_cache_mb": "64"}, "--kv-cache-mb must be a positive integer, not '64'"),
        ({"device": "gpu"}, "--device must be"),
        ({"backend": "cuda"}, "--backend must be"),
        ({"graphs": "no"}, "--graphs must be True or False"),
        ({"max_sequences": 9, "max_batch_tokens": 8}, "each sequence takes a token"),
    ],
)
def test_wrong_machine_options_are_refused_at_once(options, message):
    with pytest.raises(BatchmillError, match=message):
        Client.local(**options)


def test_a_wait_says_once_that_no_worker_serves_the_queue(client, caplog, monkeypatch):
    monkeypatch.setattr("batchmill.jobs.results.waiting._WORKER_CHECK_SECONDS", 0)
    job = client.submit(["a"], options=JobOptions(model="echo", queue="typo"))
    with pytest.raises(TimeoutError, match="batchmill worker --queue typo"):
        client.wait(job, timeout=0.3)
    assert caplog.text.count("No worker serves the queue 'typo'") == 1
