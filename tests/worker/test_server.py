"""Real engine processes, with real faults."""

import re
import signal
import time
from contextlib import closing

import jinja2
import llguidance
import numpy
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker.engine.ipc.child import ENGINE_COMMAND
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel
from testkit.asking import HELLO, TODAY, as_openai, ask, request_for
from testkit.generations import tokens
from testkit.models import TOKENS, tiny_model
from testkit.quantizers import FORMATS, quantize_model
from testkit.sabotage import FATAL_POSITION, engine_command
from testkit.services import eventually

INNOCENT = [
    {"prompt": tokens(40 + seed, seed), "max_tokens": 30, "seed": seed, "logprobs": 1}
    | {"ignore_eos": True, "return_token_ids": True}
    for seed in range(3)
]
CULPRIT = {"prompt": tokens(FATAL_POSITION - 3, seed=9), "max_tokens": 9, "ignore_eos": True}


@pytest.fixture
def serve():
    servers = []

    def serve(folder, command=ENGINE_COMMAND, **machine):
        servers.append(server := EngineServer(MachineOptions("cpu", threads=1, **machine), command))
        model = PinnedModel(str(folder), server.pin(str(folder)))
        server.environment = server.load(model, give_up=lambda: False)
        return server

    yield serve
    for server in servers:
        server.close()


def leader_of(server):
    return psutil.Process(server._supervisor._process._process.pid)


def ask_despite(server, mishap, bodies):
    """The engine is paused until the mishap is over, so that it finds work in flight."""
    leader = leader_of(server)
    leader.suspend()
    for key, body in enumerate(bodies):
        server.submit(key, request_for(body), key, TODAY)
    mishap()
    if leader.is_running():
        leader.send_signal(signal.SIGCONT)
    answers = {}
    while len(answers) < len(bodies):
        answers.update(server.poll(60))
    return [as_openai(answers[key]) for key in range(len(bodies))]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "code"),
    [("segfault", "engine_crashed"), ("kill", "out_of_memory"), ("hang", "request_timeout")],
)
@pytest.mark.long
def test_a_fatal_request_fails_alone(serve, tmp_path, fault, code):
    hang_seconds = 4 if fault == "hang" else 120
    server = serve(tiny_model(tmp_path), engine_command(fault), hang_seconds=hang_seconds)
    quiet = ask(server, *INNOCENT)
    first, failure, *rest = ask(server, INNOCENT[0], CULPRIT, *INNOCENT[1:])
    assert isinstance(failure, RequestFailed) and failure.code == code
    assert choices([first, *rest]) == choices(quiet)


def test_a_request_that_cannot_be_tokenized_or_written_fails_alone(serve, tmp_path, monkeypatch):
    server = serve(tiny_model(tmp_path))
    render = server._frontend.render

    def faulty(prepared, completions):
        if prepared.request.seed == 1:
            raise IndexError
        return render(prepared, completions)

    quiet = ask(server, INNOCENT[0], INNOCENT[2])
    monkeypatch.setattr(server._frontend, "render", faulty)
    first, failure, last = ask(server, *INNOCENT)
    assert failure.code == "engine_crashed" and "IndexError" in failure.message
    assert choices([first, last]) == choices(quiet)

    # The library refuses a whole batch for half a surrogate pair. The key 0 is used twice.
    text = {"prompt": "a b", "max_tokens": 3, "seed": 0}
    request = request_for(text)
    server.submit(0, request.model_copy(update={"max_tokens": 1}), 0, TODAY)
    server.cancel(0)
    server.submit(2, request.model_copy(update={"prompts": ["a\ud800"]}), 0, TODAY)
    server.submit(0, request, 0, TODAY)
    answers = {}
    while len(answers) < 2:
        answers.update(server.poll(60))
    assert answers[2].code == "engine_crashed" and server.room() == 512
    assert answers[0]["choices"] == ask(server, text)[0]["choices"]


def choices(answers):
    return [answer["choices"] for answer in answers]


def test_a_one_off_kill_costs_nothing_but_a_changed_model_is_never_served(serve, tmp_path):
    server = serve(tiny_model(tmp_path))
    quiet = ask(server, *INNOCENT)
    assert choices(ask_despite(server, leader_of(server).kill, INNOCENT)) == choices(quiet)

    tiny_model(tmp_path, seed=1)
    with pytest.raises(ModelUnavailable, match="has changed"):
        ask_despite(server, leader_of(server).kill, INNOCENT)


def test_the_requests_that_broke_other_engines_work(serve, tmp_path):
    source = tiny_model(tmp_path / "source", vocab_size=4 * TOKENS)
    server = serve(quantize_model(source, tmp_path, *FORMATS["quip"])[0])
    short = HELLO | {"max_tokens": 40, "seed": 1, "return_token_ids": True, "ignore_eos": True}
    mirostat = short | {"mirostat_mode": 2, "mirostat_tau": 6.5, "mirostat_eta": 0.2}
    for key in (100, 101):
        server.submit(key, request_for(short | {"n": 3}), 0, TODAY)
        server.poll(0)
        server.cancel(key)
        server.cancel(key)
    server.cancel(102)

    empty = {"prompt": "Hi", "max_tokens": 0}
    answers = ask(server, mirostat, empty, short | {"stream": True}, short | {"stream": False})
    (sampled,), (nothing,), streamed, whole = choices(answers)
    assert len(sampled["token_ids"]) == 40 and max(sampled["token_ids"]) < TOKENS
    assert (nothing["text"], nothing["finish_reason"]) == ("", "length")
    assert streamed == whole
    assert server.poll(0) == [] and server.room() == 512


def test_large_answers_are_admitted_and_written_a_few_at_a_time(serve, tmp_path):
    server = serve(tiny_model(tmp_path, max_position_embeddings=1 << 15))
    scored = HELLO | {"logprobs": True, "top_logprobs": 20}

    def admitted(body):
        keys = []
        while server.room():
            keys.append(len(keys))
            server.submit(keys[-1], request_for(body), 0, TODAY)
        for key in keys:
            server.cancel(key)
        return len(keys)

    assert admitted(scored | {"max_tokens": 1000}) == admitted(scored) == 512
    assert admitted(scored | {"max_tokens": 30_000}) == 54

    prompt = {"prompt": tokens(500, seed=0), "echo": True, "max_tokens": 0, "n": 20}
    for key in range(4):
        server.submit(key, request_for(prompt | {"logprobs": 20}), 0, TODAY)
    server.submit(4, request_for(prompt), 0, TODAY)
    polls = []
    while sum(polls) < 5:
        time.sleep(0.2)  # so that several have ended
        polls.append(len(server.poll(60)))
    assert max(polls) <= 2 and server.room() == 512

    # A larger batch gets more requests, and no more log-probabilities.
    server = serve(tmp_path, max_sequences=1024, kv_cache_mb=16)
    assert admitted(scored | {"max_tokens": 700}) == 2048
    assert admitted(scored | {"max_tokens": 30_000}) == 54


def test_the_fingerprint_knows_every_library_that_decides_an_answer(tmp_path):
    _, environment = start_engine(
        tiny_model(tmp_path), MachineOptions("cpu", kv_cache_mb=1, threads=1)
    )
    for library in (llguidance, jinja2, numpy):
        assert environment.versions[library.__name__] == library.__version__


@pytest.mark.long
def test_two_ranks_match_one_and_survive_the_loss_of_either(serve, tmp_path):
    source = tiny_model(tmp_path / "source", "mixtral")
    folder, _ = quantize_model(source, tmp_path, *FORMATS["awq"])
    alone = ask(serve(folder), *INNOCENT)
    server = serve(folder, tensor_parallel=2, graphs=True, overlap=True)
    assert server.environment.tensor_parallel == 2
    split = ask(server, *INNOCENT)
    for (one,), (two,) in zip(choices(alone), choices(split), strict=True):
        assert one["token_ids"] == two["token_ids"]
        expected = pytest.approx(one["logprobs"]["token_logprobs"], abs=1e-4)
        assert two["logprobs"]["token_logprobs"] == expected

    ranks = leader, follower = leader_of(server), *leader_of(server).children()
    addresses = {socket.laddr.ip for rank in ranks for socket in rank.net_connections("inet")}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}

    assert choices(ask_despite(server, follower.kill, INNOCENT)) == choices(split)
    assert has_ended(leader)

    (bereft,) = leader_of(server).children()
    assert choices(ask_despite(server, leader_of(server).kill, INNOCENT)) == choices(split)
    eventually(lambda: has_ended(bereft))

    (follower,) = leader_of(server).children()
    follower.suspend()  # it cannot even notice that the first rank has gone
    server.close()
    eventually(lambda: has_ended(follower))


@pytest.mark.long
def test_two_ranks_share_a_recurrent_prefix(serve, tmp_path):
    folder = tiny_model(tmp_path, "granitemoehybrid")
    stem, options = list(range(3, 73)), {"max_tokens": 6, "seed": 0, "return_token_ids": True}
    bodies = [{"prompt": [*stem, end, 9], "n": 2, **options} for end in (5, 6)]
    split = ask(serve(folder, tensor_parallel=2, graphs=True, overlap=True), *bodies)
    assert choices(split) == choices(ask(serve(folder), *bodies))


@pytest.mark.long
def test_a_rank_that_runs_out_of_memory_shrinks_the_step_for_all(serve, tmp_path, caplog):
    source = tiny_model(tmp_path / "source", "mixtral")
    folder, _ = quantize_model(source, tmp_path, *FORMATS["gptq-act-order"])  # gathers its heads
    quiet = ask(serve(folder, tensor_parallel=2), *INNOCENT)
    server = serve(folder, engine_command("uneven_shortage"), tensor_parallel=2, overlap=True)
    leader = leader_of(server)
    failure, *others = ask(server, CULPRIT, *INNOCENT)
    assert failure.code == "out_of_memory" and choices(others) == choices(quiet)
    sizes = [int(size) for size in re.findall(r"on a step of (\d+) tokens", caplog.text)]
    assert max(sizes) > 40 and any(20 < size <= 40 for size in sizes)
    assert leader_of(server).pid == leader.pid


def test_a_fault_in_another_ranks_share_is_named(serve, tmp_path):
    path = tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.up_proj.weight"][-1, 0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        serve(tmp_path, tensor_parallel=2)


def test_a_job_s_cache_type_and_the_machine_s_batch_reach_the_engine(tmp_path):
    folder = str(tiny_model(tmp_path))
    machine = MachineOptions("cpu", threads=1, kv_cache_mb=4, max_sequences=700)
    with closing(EngineServer(machine)) as server:
        model = PinnedModel(folder, server.pin(folder), kv_dtype="int8")
        assert server.load(model, give_up=lambda: False).kv_dtype == "int8"
        assert server.room() == 2 * 700
