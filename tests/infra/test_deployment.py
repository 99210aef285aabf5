"""The files in infra/ are valid, and agree with the code."""

import json
import os
import re
import signal
import subprocess
import sys

import boto3
import httpx
import pytest
import typer
import yaml
from botocore import xform_name

from batchmill.jobs.broker.queues import busy_key, queue_key
from batchmill.jobs.cli.commands import app
from batchmill.jobs.inbox import INBOX
from batchmill.jobs.settings import Settings
from testkit.fleet import cli, prompts, write_jsonl
from testkit.needs import ROOT
from testkit.services import eventually, free_port, program

INFRA = ROOT / "infra"
CACHE = "/home/batchmill/.cache"
# The permission that AWS asks for each operation.
PERMISSIONS = {
    "get_object": "s3:GetObject",
    "head_object": "s3:GetObject",
    "put_object": "s3:PutObject",
    "create_multipart_upload": "s3:PutObject",
    "upload_part": "s3:PutObject",
    "complete_multipart_upload": "s3:PutObject",
    "abort_multipart_upload": "s3:AbortMultipartUpload",
    "delete_object": "s3:DeleteObject",
    "delete_objects": "s3:DeleteObject",
    "list_objects_v2": "s3:ListBucket",
}


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def assert_understood(arguments, environment=()):
    """The CLI takes these arguments, and Batchmill has these settings. Returns the options."""
    name, *rest = arguments
    context = typer.main.get_command(app).commands[name].make_context(name, rest)
    fields = [*Settings.model_fields, "aliases", "min_free_percent", "cache_gb"]
    known = {f"BATCHMILL_{field.upper()}" for field in fields}
    assert {variable for variable in environment if variable.startswith("BATCHMILL_")} <= known
    return context.params


def assert_insists_on_a_gpu(arguments, environment=()):
    options = assert_understood(arguments, environment)
    assert (arguments[0], options["device"], options["no_fallback"]) == ("worker", "cuda", True)


def image_stages():
    stages = re.split(r"^FROM .* AS ", (INFRA / "Dockerfile").read_text(), flags=re.MULTILINE)
    return {stage.split()[0]: stage for stage in stages}


@pytest.fixture(scope="module")
def objects():
    documents = yaml.safe_load_all(output_of(program("kubectl"), "kustomize", INFRA / "kubernetes"))
    return {(it["kind"], it["metadata"]["name"]): it for it in documents}


@pytest.fixture(scope="module")
def services():
    compose = program("docker-compose"), "-f", INFRA / "compose.yaml", "--profile", "gpu"
    return json.loads(output_of(*compose, "config", "--format", "json"))["services"]


def test_the_compose_file_is_valid_and_its_commands_exist(services):
    stages = re.findall(r"^FROM .* AS (\w+)$", (INFRA / "Dockerfile").read_text(), re.MULTILINE)

    for name in ("worker", "gpu-worker", "tick", "server"):
        assert_understood(services[name]["command"], services[name]["environment"])
        assert services[name]["build"]["target"] in stages
    published = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}


def test_both_images_run_as_a_user_other_than_root():
    for target in ("cpu", "cuda"):
        assert re.findall(r"^USER (\S+)", image_stages()[target], re.MULTILINE) == ["10001"]


def test_the_gpu_image_finds_gkes_driver_and_each_image_names_its_device():
    stages = image_stages()
    cpu, cuda = (json.loads(re.search(r"\nCMD (.*)", stages[it])[1]) for it in ("cpu", "cuda"))
    assert_insists_on_a_gpu(cuda)
    assert assert_understood(cpu)["device"] == "cpu"
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in stages["cuda"]


def test_composes_gpu_worker_insists_on_its_gpu_and_has_room(services):
    worker = services["gpu-worker"]
    assert_insists_on_a_gpu(worker["command"])
    assert int(worker["shm_size"]) >= 1 << 30
    assert [volume["target"] for volume in worker["volumes"]] == [CACHE]
    assert f"HF_HOME={CACHE}/" in image_stages()["base"]
    assert assert_understood(services["worker"]["command"])["device"] == "cpu"


def test_a_worker_pod_insists_on_its_gpu_and_has_room(objects):
    pod = objects["ScaledJob", "workers-default"]["spec"]["jobTargetRef"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {it["name"]: it["value"] for it in container["env"]}
    assert_insists_on_a_gpu(container["args"], variables)
    volumes = {volume["name"]: volume["emptyDir"] for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounts == {CACHE: {}, "/dev/shm": {"medium": "Memory", "sizeLimit": "2Gi"}}
    assert "ephemeral-storage" in container["resources"]["requests"]
    assert int(variables["BATCHMILL_MIN_FREE_PERCENT"]) > 15  # below that, the kubelet evicts


def test_redis_admits_keda_in_its_usual_namespaces(objects):
    (rule,) = objects["NetworkPolicy", "redis"]["spec"]["ingress"]
    _, own, system = rule["from"]
    assert own["namespaceSelector"]["matchExpressions"][0]["values"] == ["keda", "openshift-keda"]
    assert list(system["namespaceSelector"]["matchLabels"].values()) == ["kube-system"]
    assert system["podSelector"] == {"matchLabels": {"app": "keda-operator"}}


def test_the_scaler_counts_waiting_and_running_work_and_goes_to_zero(objects):
    spec = objects["ScaledJob", "workers-default"]["spec"]
    lists = [trigger["metadata"]["listName"] for trigger in spec["triggers"]]
    assert lists == [queue_key("default"), busy_key("default"), INBOX]
    assert spec["minReplicaCount"] == 0
    assert spec["scalingStrategy"]["multipleScalersCalculation"] == "sum"


def test_the_pods_get_their_image_their_settings_and_commands_that_exist(objects):
    for pod in (
        objects["ScaledJob", "workers-default"]["spec"]["jobTargetRef"]["template"],
        objects["CronJob", "tick"]["spec"]["jobTemplate"]["spec"]["template"],
        objects["Deployment", "server"]["spec"]["template"],
    ):
        (container,) = pod["spec"]["containers"]
        settings = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        assert_understood(container["args"], settings)
        assert container["image"].startswith("registry.example.com/batchmill:")


def test_the_iam_policy_allows_exactly_the_calls_in_the_code():
    service = boto3.Session()._session.get_service_model("s3")
    sources = [path for folder in ("jobs", "worker") for path in (ROOT / folder).rglob("*.py")]
    words = {word for path in sources for word in re.findall(r"\w+", path.read_text())}
    called = words & set(map(xform_name, service.operation_names))
    statements = json.loads((INFRA / "iam-policy.json").read_text())["Statement"]

    allowed = {action for statement in statements for action in statement["Action"]}
    assert allowed == {PERMISSIONS[operation] for operation in called}


@pytest.mark.long
def test_up_starts_a_stack_that_finishes_a_job_and_stops_on_ctrl_c(tmp_path):
    for name in ("redis-server", "weed"):
        program(name)
    command = [sys.executable, "-P", INFRA / "up.py", "--folder", tmp_path / "stack"]
    port = free_port(span=6)
    with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.PIPE) as stack:
        try:
            assert stack.stdout.readline().startswith(b"Ready")
            lines = (tmp_path / "stack/env").read_text().splitlines()
            env = os.environ | dict(line.removeprefix("export ").split("=") for line in lines)
            source = write_jsonl(tmp_path / "input.jsonl", prompts(2, model=str(tmp_path / "none")))
            done = cli("submit", source, "--wait", env=env)
            assert (done.returncode, "no model folder" in done.stderr) == (1, True)
            eventually(lambda: "server_started" in (tmp_path / "stack/server.log").read_text())
            batches = httpx.get(f"http://127.0.0.1:{port + 5}/v1/batches", timeout=120).json()
            assert [batch["status"] for batch in batches["data"]] == ["failed"]
        finally:
            stack.send_signal(signal.SIGINT)
        assert stack.wait(120) == 0
    assert "worker_stopped" in (tmp_path / "stack/worker-1.log").read_text()
