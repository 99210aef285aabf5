"""One worker's room, engine and memory, between the jobs that it holds."""

import threading
from unittest.mock import Mock

from batchmill.jobs import JobOptions
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.runner import MAX_UNSTORED_BYTES, Runner
from batchmill.worker.serving.engine_server import EngineServer
from testkit.echo import EchoServer
from testkit.fleet import codes, prompts
from testkit.models import tiny_model
from testkit.running import running


def test_small_jobs_end_while_a_large_one_fills_all_the_room(client, tmp_path, monkeypatch):
    monkeypatch.setenv("ECHO_ROOM", "4")
    gated = prompts(60, special=dict.fromkeys(range(1, 61), "!gate end"))
    large = client.submit(gated, options=JobOptions(shard_size=60))
    server = EchoServer()
    with running(client, server) as until:
        until(lambda: server.room() == 0)
        small = [client.submit(prompts(9), options=JobOptions(shard_size=3)) for _ in range(3)]
        until(lambda: all(client.status(job).is_finished for job in small))
        assert client.status(large).request_counts.completed == 0
        (tmp_path / "end").touch()
        until(lambda: client.status(large).is_finished)
    assert [codes(list(client.results(job))) for job in [large, *small]] == [{}] * 4


def test_a_small_job_uses_the_loaded_model_while_another_model_waits(client, tmp_path):
    long = client.submit(prompts(2, "a", special={1: "!gate end"}))
    with running(client, EchoServer(), lease_seconds=1, checkpoint_seconds=0.1) as until:
        until(lambda: client.status(long).request_counts.completed)
        other = client.submit(prompts(1, "b"))
        until(lambda: any("/leases/" in e.key for e in client.store.entries(f"jobs/{other}/")))
        small = client.submit(prompts(1, "a"))
        until(lambda: client.status(small).is_finished)
        assert not client.status(long).is_finished
        (tmp_path / "end").touch()
        until(lambda: client.status(other).is_finished)


def test_only_a_small_job_overtakes_a_shard_that_waits_for_its_model(client):
    running_now, waiting, large, small = shards = [
        Mock(is_open=True, candidates=None) for _ in range(4)
    ]
    large.handle.is_small = False
    runner = Runner(WorkerContext("test", client.store, client.settings, "default"), Mock())
    runner.claimer.shards = tuple(shards)
    runner.switcher.prepare = lambda leased, may_switch: leased is not waiting
    runner._prepare_models()
    assert list(runner._ready) == [running_now, small]


def test_a_small_job_overtakes_long_answers_in_the_real_engine(client, tmp_path):
    model = str(tiny_model(tmp_path / "model", max_position_embeddings=1 << 15))
    endless = {"model": model, "prompt": "a", "n": 128, "max_tokens": 30_000, "ignore_eos": True}
    large = client.submit([endless] * 20)
    server = EngineServer(MachineOptions("cpu", threads=1))
    with running(client, server, lease_seconds=3) as until:
        until(lambda: server.room() == 0)
        small = client.submit(
            [{"model": model, "prompt": "b", "max_tokens": 2, "ignore_eos": True}]
        )
        until(lambda: client.status(small).is_finished)
        assert client.status(large).request_counts.completed == 0
    assert client.status(small).usage.completion_tokens == 2


class Verbose(EchoServer):
    """Each poll gives one answer, of a megabyte."""

    answered = 0

    def poll(self, timeout):
        self.ready = getattr(self, "ready", None) or super().poll(timeout)
        if not self.ready:
            return []
        answer = self.ready.pop()
        answer.outcome["choices"][0]["text"] = "x" * (1 << 20)
        self.answered += 1
        return [answer]


def test_answers_wait_in_the_engine_while_the_store_is_behind(client, monkeypatch):
    job = client.submit(prompts(48), options=JobOptions(shard_size=48))
    server, is_writing, may_write = Verbose(), threading.Event(), threading.Event()

    def slowly(write):
        def slow_write(key, data, *rest):
            if "/records/" in key:
                is_writing.set()
                may_write.wait()
            return write(key, data, *rest)

        return slow_write

    for name in ("put", "create"):
        monkeypatch.setattr(client.store, name, slowly(getattr(client.store, name)))
    most = MAX_UNSTORED_BYTES >> 20
    with running(client, server, lease_seconds=3000, checkpoint_seconds=3000) as until:
        try:
            until(lambda: is_writing.is_set() and server.answered >= most)
            may_write.wait(0.2)  # time enough to take all the others
            assert server.answered == most
        finally:
            may_write.set()
        until(lambda: client.status(job).is_finished)
    assert client.status(job).request_counts.completed == 48
