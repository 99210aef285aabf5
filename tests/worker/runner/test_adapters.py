"""Jobs with an adapter: the commands, pins, stored formats and guards."""

import json
import sys

import pytest
import torch
from huggingface_hub import constants

from batchmill.jobs.client import Client
from batchmill.jobs.errors import UsageError
from batchmill.jobs.options import JobOptions, ModelChoice
from batchmill.jobs.schedules import editing
from batchmill.jobs.server.admission import parse_aliases
from batchmill.jobs.settings import Settings
from batchmill.kernels.select import make_backend
from batchmill.worker import sources
from batchmill.worker.errors import ModelError
from batchmill.worker.loader.load import load_model
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.adapters import edit_adapter, plain_adapter
from testkit.echo import EchoServer
from testkit.fleet import cli, folder_records, prompts, write_jsonl
from testkit.forward import logits_of, prompt_logprobs
from testkit.hub import mock_hub
from testkit.models import tiny_model
from testkit.running import run_to_end
from testkit.serving import chat_lines, in_thread

BATCHMILL = [sys.executable, "-P", "-m", "batchmill.jobs.cli"]


class FetchingServer(EchoServer):
    """Finds, pins and fetches as the real server does, and starts no engine."""

    pin, base_of, pin_base = EngineServer.pin, EngineServer.base_of, EngineServer.pin_base

    def load(self, model, give_up):
        sources.fetch(model.name, model.revision)
        return super().load(model, give_up)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    with mock_hub() as hub:
        url = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture
def base(tmp_path):
    return tiny_model(tmp_path / "base")


def run_job(client, **options):
    job = client.submit(prompts(2), options=JobOptions(**options))
    return job, run_to_end(client, FetchingServer(), job)


def test_run_merges_the_adapter_and_starts_again_when_the_base_changes(tmp_path, base):
    adapter, out = plain_adapter(tmp_path / "adapter", base), tmp_path / "out"
    body = {"prompt": "in the end", "max_tokens": 0, "echo": True, "logprobs": 1}
    file = write_jsonl(tmp_path / "in.jsonl", [{"custom_id": "a"} | body])

    def run(*options):
        done = cli("run", file, "--out", out, "--model", adapter, *options, command=BATCHMILL)
        assert done.returncode == 0, done.stderr
        (origin,) = json.loads((out / "manifest.json").read_text())["provenance"]
        assert (origin["base"], origin["base_revision"]) == (str(base), sources.pin(str(base)))
        (choice,) = folder_records(out)[0]["response"]["body"]["choices"]
        return origin["system_fingerprint"], choice["logprobs"]["token_logprobs"][1:]

    fingerprint, logprobs = run()
    folder = sources.fetch(str(adapter), sources.pin_with_base(str(adapter)))
    prompt = load_tokenizer(base).encode(body["prompt"])
    backend = make_backend("reference", torch.device("cpu"), torch.float32)
    merged, plain = (
        prompt_logprobs(logits_of(load_model(each, backend), [prompt])[0], prompt).tolist()
        for each in (folder, base)
    )
    assert logprobs == pytest.approx(merged, abs=1e-4) and merged != pytest.approx(plain, abs=0.01)
    tiny_model(base, seed=1)
    assert run()[0] != fingerprint


def test_validate_fetches_no_weights_and_takes_every_job_option(tmp_path, base, hub):
    hub.publish("org/base", base)
    hub.publish("org/lora", plain_adapter(tmp_path / "adapter", "/on/the/trainer"))
    file = write_jsonl(tmp_path / "in.jsonl", prompts(2))
    done = cli("validate", file, "--model", "org/lora", command=BATCHMILL)
    assert done.returncode == 1 and "Name the base with --base" in done.stdout
    options = "--model org/lora --base org/base --quantize int8 --dtype bf16 --seed 1 --queue q"
    done = cli("validate", file, *options.split(), command=BATCHMILL)
    assert "2 of 2 lines are good" in done.stdout
    assert not [name for _, name in hub.requests if name.endswith((".safetensors", ".bin"))]


def test_the_pin_holds_both_when_their_branches_move(tmp_path, base, hub):
    adapter = plain_adapter(tmp_path / "adapter", "org/base")
    first, own = hub.publish("org/base", base), hub.publish("org/lora", adapter)
    pin = sources.pin_with_base("org/lora")
    assert pin == f"{own}+org/base@{first}"
    weights = (base / "model.safetensors").read_bytes()
    second = hub.publish("org/base", tiny_model(base, seed=1))
    assert (sources.fetch("org/lora", pin) / "model.safetensors").read_bytes() == weights

    client = Client(str(tmp_path / "store"))
    for given, base_revision in [(pin, first), (own, second)]:
        choice = ModelChoice(model="org/lora", revision=given)
        job, _ = run_job(client, model="it", aliases={"it": choice})
        assert client.status(job).provenance[0].revision == f"{own}+org/base@{base_revision}"
    hub.status = 503
    assert sources.pin_with_base("org/lora") == f"{own}+org/base@{second}"

    hub.status = None
    hub.publish("org/base", base, branch="v2")
    assert "+org/base@v2@" in sources.pin_with_base(str(edit_adapter(adapter, revision="v2")))


def test_a_base_that_changes_under_a_job_is_refused(tmp_path, base):
    adapter = str(plain_adapter(tmp_path / "adapter", base))
    pin = sources.pin_with_base(adapter)
    tiny_model(base, seed=1)
    with pytest.raises(ModelError, match=r"The base .* has changed"):
        sources.fetch(adapter, pin)


def test_only_what_an_earlier_release_would_get_wrong_has_a_new_format(tmp_path, base):
    client, adapter = Client(str(tmp_path / "store")), plain_adapter(tmp_path / "adapter", base)
    file = str(write_jsonl(tmp_path / "in.jsonl", prompts(1)))

    def stored(**options):
        job = client.submit(file, options=JobOptions(**options))
        return client.store.get(f"jobs/{job}/job.json").data

    plain = stored(model="org/model")
    assert json.loads(plain)["format"] == 1 and b'"base"' not in plain and b"offered" not in plain
    assert json.loads(stored(model="org/model", base="org/base"))["format"] == 2
    assert json.loads(stored(model=str(adapter)))["format"] == 2
    for name, given, number in [("plain", None, 1), ("based", "org/base", 2)]:
        draft = editing.draft(name, "0 2 * * *", "UTC", file, False)
        editing.add(client.store, draft, JobOptions(base=given))
        assert editing.pause(client.store, name).format == number


@pytest.mark.parametrize("given", [None, "private/base"])
def test_a_worker_reads_no_base_outside_its_models(given, tmp_path, base, hub, monkeypatch):
    monkeypatch.setenv("BATCHMILL_MODELS", f"{tmp_path}/adapter,org/*")
    hub.publish("private/base", base)
    adapter = plain_adapter(tmp_path / "adapter", "org/base" if given else "private/base")
    _, records = run_job(Client(str(tmp_path / "store")), model=str(adapter), base=given)
    error = records[0]["error"]
    assert error["code"] == "model_not_found" and "'private/base'" in error["message"]
    assert not hub.requests


@pytest.mark.parametrize(
    ("patterns", "model", "named", "words"),
    [
        ("org/*", "org/lora", "org/base", None),
        ("org/*", "org/lora", "private/base", "does not offer 'private/base'"),
        ("*", "org/lora", "{tmp}/base", "is on the hub, and its base"),
        ("*,{tmp}/adapter", "{tmp}/adapter", "{tmp}/base", "does not offer"),
        ("{tmp}/*", "{tmp}/adapter", "{tmp}/base", None),
        ("org/*", "own", "private/base", "does not offer 'private/base'"),
        ("org/*", "based", "private/base", None),
    ],
)
def test_the_servers_guards_hold_for_a_base(
    patterns, model, named, words, tmp_path, base, hub, monkeypatch
):
    patterns, model, named = (text.format(tmp=tmp_path) for text in (patterns, model, named))
    hub.publish("org/base", base)
    hub.publish("private/base", base)
    hub.publish("org/lora", plain_adapter(tmp_path / "adapter", named))
    worker = Client(str(tmp_path / "store"))  # it may load anything
    monkeypatch.setenv("BATCHMILL_MODELS", patterns)
    aliases = [] if "/" in model else ["own=org/lora", "based=org/lora,base=org/base"]
    with in_thread(tmp_path / "store", aliases=aliases) as server:
        job = server.create(chat_lines(1, model)).id
    (record,) = run_to_end(worker, FetchingServer(), job)
    assert words in record["error"]["message"] if words else not record["error"]


def test_an_alias_may_not_name_a_base_outside_the_servers_models():
    with pytest.raises(UsageError, match="'private/base', outside BATCHMILL_MODELS"):
        parse_aliases(["a=org/lora,base=private/base"], "default", Settings(models=("org/*",)))
