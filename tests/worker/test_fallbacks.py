"""The real commands on a machine whose GPU torch cannot use, or whose C kernels are missing."""

import json
import os
import sys
from contextlib import closing

import pytest

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.state import catalog
from batchmill.jobs.state.lease import ShardState
from batchmill.worker import sources
from batchmill.worker.engine.settings import FallbackRefused, MachineOptions
from batchmill.worker.harness.arguments import ModelArguments
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel
from testkit.fleet import Process, cli, codes, folder_records, write_jsonl
from testkit.models import tiny_model
from testkit.running import hand_back_reason
from testkit.services import eventually

BATCHMILL = (sys.executable, "-P", "-m", "batchmill.jobs.cli")
REQUESTS = [{"prompt": f"{n} is", "max_tokens": 3} for n in range(4)]
UNUSABLE_GPU = "This machine has an NVIDIA GPU (/dev/nvidia0) that torch cannot use"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def environment(tmp_path):
    """Every Python process in it sees `tmp_path` as the machine's root, and no working GPU."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import pathlib, sys\n"
        "from batchmill.kernels import nvidia\n"
        f"nvidia.ROOT = pathlib.Path({str(tmp_path)!r})\n"
        "if (nvidia.ROOT / 'no C kernels').exists():\n"
        "    sys.modules['batchmill.kernels.cpu'] = None\n"
    )
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    return os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "CUDA_VISIBLE_DEVICES": "99",
        "BATCHMILL_STORE": str(tmp_path / "store"),
        "BATCHMILL_LEASE_SECONDS": "4",
    }


@pytest.fixture
def start_worker(environment, tmp_path):
    workers = []

    def start(*options):
        log = tmp_path / f"worker-{len(workers)}.log"
        workers.append(Process([*BATCHMILL, "worker", "--threads=1", *options], environment, log))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
        worker.wait()


@pytest.mark.long
def test_run_refuses_and_then_resumes_with_or_without_the_option(model, environment, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", REQUESTS), tmp_path / "out"
    run = ["run", source, "--out", out, "--model", model, "--threads", 1]
    refused = cli(*run, "--no-fallback", command=BATCHMILL, env=environment)
    last_line = refused.stderr.splitlines()[-1]
    assert refused.returncode == 1
    assert last_line.startswith(UNUSABLE_GPU) and last_line.endswith("resumes the job.")
    (job,) = (out / ".batchmill/jobs").iterdir()

    slow = cli(*run, command=BATCHMILL, env=environment)
    manifest = json.loads((out / "manifest.json").read_text())
    assert (slow.returncode, manifest["id"], codes(folder_records(out))) == (0, job.name, {})
    assert f"Warning: {model}: {UNUSABLE_GPU}" in slow.stderr

    (tmp_path / "dev/nvidia0").unlink()
    run[3] = tmp_path / "plain"
    plain = cli(*run, "--no-fallback", command=BATCHMILL, env=environment)
    clean = json.loads((tmp_path / "plain/manifest.json").read_text())
    assert (plain.returncode, clean["warnings"], "Warning" in plain.stderr) == (0, [], False)
    assert clean["provenance"] == [manifest["provenance"][0] | {"warnings": []}]


@pytest.mark.long
def test_a_worker_hands_back_with_the_reason_and_another_warns(model, start_worker, tmp_path):
    (tmp_path / "no C kernels").touch()
    client = Client(tmp_path / "store")
    job = client.submit(REQUESTS, options=JobOptions(model=str(model)))
    strict = start_worker("--device=cpu", "--no-fallback")
    reason = eventually(lambda: hand_back_reason(client, job))
    assert reason in client.status(job).waiting_reason
    assert reason.startswith("The C kernels are not built, and --no-fallback forbids")
    assert strict.await_event("fallback_refused")[0]["message"] == reason
    eventually(lambda: [worker.warnings for worker in client.workers()] == [[reason]])
    lease = ShardState.read(client.store, catalog.load(client.store, job).lease_key(0))
    assert lease.hand_backs > 0 and client.status(job).request_counts.failed == 0
    strict.terminate()
    assert strict.wait(60) == 0

    lenient = start_worker()
    manifest = client.wait(job, timeout=240)
    warnings = [event["message"] for event in lenient.events("fallback")]
    assert [warning[:13] for warning in warnings] == ["This machine ", "The C kernels"]
    assert manifest.warnings == sorted(f"{model}: {warning}" for warning in warnings)
    assert (manifest.request_counts.completed, manifest.waiting_reason) == (4, None)
    (loaded,) = lenient.events("model_loaded")
    assert (loaded["device"], loaded["backend"]) == ("cpu", "reference")
    eventually(lambda: [worker.warnings for worker in client.workers()] == [warnings])


def test_bench_refuses_in_one_sentence(model, environment):
    ended = cli("bench", "--model", model, "--no-fallback", command=BATCHMILL, env=environment)
    assert ended.returncode == 1 and ended.stderr.splitlines()[-1].startswith(UNUSABLE_GPU)


def test_the_harness_takes_the_option():
    arguments = ModelArguments.check("--model_args", {"pretrained": "m", "no_fallback": True})
    assert arguments.machine().no_fallback
    assert not ModelArguments(pretrained="m").machine().no_fallback


def test_a_machine_that_would_refuse_fetches_nothing(environment, monkeypatch):
    for name in ("PYTHONPATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, environment[name])
    monkeypatch.setattr(sources, "fetch", lambda *_, **__: pytest.fail("It fetched the model."))
    server = EngineServer(MachineOptions(no_fallback=True))
    with closing(server), pytest.raises(FallbackRefused, match="forbids the CPU"):
        server.load(PinnedModel("org/model", "0" * 40), give_up=lambda: False)
