import json
import subprocess
import sys
from pathlib import Path

from batchmill.jobs.store import open_store
from testkit.models import tiny_model
from testkit.services import free_port

BATCHMILL = Path(sys.executable).with_name("batchmill")


def doctor(*arguments):
    return subprocess.run([BATCHMILL, "doctor", *arguments], capture_output=True, text=True)


def test_every_kind_of_kernel_and_both_services_pass(tmp_path, redis):
    ended = doctor("--json", "--device", "cpu", "--store", tmp_path, "--redis", redis.url)
    findings = json.loads(ended.stdout)
    assert (ended.returncode, findings["ok"], findings["fallbacks"]) == (0, True, [])
    assert [service["ok"] for service in findings["services"]] == [True, True]
    assert [len(service["operations"]) for service in findings["services"]] == [8, 5]
    assert [path.name for path in tmp_path.iterdir()] == ["store.json"]
    assert redis.client.keys() == []
    kinds = {row["kernel"].split()[0] for row in findings["kernels"]}
    assert kinds >= {"linear", "grouped_linear", "mixer", "rms_norm", "attention", "sampler"}


def test_a_models_kernels_show_as_a_table_beside_a_redis_that_is_down(tmp_path):
    nowhere = f"redis://127.0.0.1:{free_port()}"
    open_store(store := str(tmp_path / "store")).put("outbox/evt_01.json", b"{")
    services = "--redis", nowhere, "--store", store
    precision = "--quantize", "int4", "--dtype", "bf16", "--kv-dtype", "int8"
    ended = doctor("--model", tiny_model(tmp_path / "model"), *precision, *services)
    rows = ended.stdout.splitlines()
    assert ended.returncode == 1
    assert any(row.startswith("redis") and "Cannot use Redis" in row for row in rows)
    assert any(row.startswith("linear int4") and row.endswith("ok") for row in rows)
    assert any(row.startswith("attention") and "int8_cache" in row for row in rows)
    assert any(row.startswith("DAMAGED") and "evt_01.json" in row for row in rows)
    assert "  multipart upload             ok" in rows
    assert "Traceback" not in ended.stderr
