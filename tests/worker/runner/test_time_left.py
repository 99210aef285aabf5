"""Time left, on simulated timelines: the real meter and leases, a made-up engine and clock."""

import json
import random
import time
from collections import deque
from itertools import islice

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.records import AnswerUsage
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import JobState, Shard
from batchmill.jobs.state.lease import Pace, Report, ShardState
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.state.time_left import seconds_left
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.runner.answer_forecast import AnswerForecast
from batchmill.worker.runner.pace_meter import PaceMeter
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import Progress
from testkit.evaluating import command
from testkit.fleet import prompts
from testkit.handwork import claim
from testkit.models import tiny_model
from testkit.running import running
from testkit.serving import in_thread

PROMPT = 60


def timeline(monkeypatch, lengths, limit, speed=lambda second: 1500, can_stop=True):
    """Run one shard with 256 sequences at once. Returns the forecast of each second.

    The engine is made up: `speed` is its output tokens a second. A prompt's token costs a fifth of
    one, which is not what the meter assumes, except where the answers' lengths are known.
    """
    forecasts, meter = [], PaceMeter()
    for name in ("time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: 1000.0 + len(forecasts))
    job = type("Job", (), {"shards": [Shard(0, len(lengths))], "models": [0]})()
    job.why_not_run = lambda *_: None
    outputs, credit, step = dict.fromkeys(range(len(lengths)), 0), 0, deque()
    while outputs:
        credit += speed(len(forecasts))
        while outputs and credit > 0:
            step = step or deque(islice(outputs, 256))
            line = step.popleft()
            credit -= 1 if outputs[line] else PROMPT / (5 if can_stop else 3)
            outputs[line] += 1
            if outputs[line] == min(lengths[line], limit):
                reason = "stop" if lengths[line] < limit else "length"
                meter.note_answer(line, AnswerUsage(PROMPT, outputs.pop(line), 0, [reason]))
        queued = islice(outputs.items(), 512)
        meter.sample({0: {n: Progress(PROMPT * (at > 0), at, limit, can_stop) for n, at in queued}})
        lease = ShardState(
            holder="test",
            until=time.time() + 30,
            tally=Counts(completed=len(lengths) - len(outputs)),
            reports={"": Report(pace=meter.pace(0, len(outputs)))},
        )
        forecasts.append(seconds_left(JobProgress(job, Counts(), {0: lease}, {}), JobState()))
    return forecasts


def ratios(forecasts, first=0):
    """Predicted over actual, but for the last five seconds."""
    end = len(forecasts) - 1.5  # it falls within the last second
    return [forecasts[at] / (end - at) for at in range(first, int(end) - 5) if forecasts[at]]


def lengths(count, mu=5, sigma=0.4):
    draw = random.Random(1)
    return [round(draw.lognormvariate(mu, sigma)) + 1 for _ in range(count)]


@pytest.mark.parametrize(
    ("answers", "limit", "can_stop", "shown", "factor"),
    [
        (lengths(400), 256, True, 0.5, 1.5),
        (lengths(400), 100_000, True, 0.3, 1.5),
        (lengths(400, 4.5, 1), 4096, True, 0.2, 2.5),  # its longest answers cannot be foreseen
        ([999] * 400, 200, True, 0.6, 1.5),
        ([999] * 400, 200, False, 0.85, 1.1),
        (lengths(2000, 4), 512, True, 0.8, 1.25),
    ],
    ids=["capped", "no cap", "long tail", "all cut short", "known lengths", "steady"],
)
def test_answers_that_grow_together_and_end_late(
    monkeypatch, answers, limit, can_stop, shown, factor
):
    forecasts = timeline(monkeypatch, answers, limit, can_stop=can_stop)
    found = ratios(forecasts)
    assert len(found) >= shown * (len(forecasts) - 6)
    assert 1 / factor < min(found) <= max(found) < factor
    assert max(filter(None, forecasts[-6:])) < 15
    assert forecasts[:3] == [None] * 3


def test_a_stall_shows_nothing_and_is_forgotten(monkeypatch):
    def speed(second):
        return 0 if second < 100 or 130 <= second < 300 else 1500

    forecasts = timeline(monkeypatch, lengths(2000, 4), 512, speed)
    assert forecasts[129] and not any(forecasts[:100] + forecasts[136:300])
    found = ratios(forecasts, first=300)
    assert len(found) > 40 and 0.8 < min(found) <= max(found) < 1.25


def test_it_follows_a_change_of_speed(monkeypatch):
    forecasts = timeline(monkeypatch, lengths(2000, 4), 512, lambda at: 3000 if at < 25 else 750)
    found = ratios(forecasts, first=45)
    assert len(found) > 30 and 0.8 < min(found) <= max(found) < 1.25


def test_slow_steps_are_no_stall(monkeypatch):
    forecasts = timeline(monkeypatch, [99] * 256, 30, lambda at: 25, can_stop=False)
    found = ratios(forecasts[:-20], first=200)
    assert len(found) > 150


def test_lines_that_take_another_s_answer_cost_nothing():
    meter = PaceMeter()
    for line in range(4):
        meter.note_answer(line, AnswerUsage(0, 100, 0, ["stop"]))
        for _ in range(9):
            meter.note_copy()
        meter.sample({})
    assert meter.pace().tokens_a_line == 10


def test_the_forecast_finds_the_mean_that_early_answers_understate():
    answers = lengths(4000, 4, 0.8)
    seen_until = [random.Random(n).randrange(1, 400) for n in range(4000)]
    pairs = list(zip(answers, seen_until, strict=True))
    stopped = [length for length, seen in pairs if length <= seen]
    forecast = AnswerForecast(stopped, [seen for length, seen in pairs if length > seen])
    for at in (0, 100):
        rests = [min(length, 300) - at for length in answers if length > at]
        assert forecast.tokens_left(at, 300) == pytest.approx(sum(rests) / len(rests), rel=0.05)
    assert sum(stopped) / len(stopped) < 0.9 * forecast.tokens_left(0, 300)


def test_a_fleet_s_paces_add_up_and_every_view_shows_the_sum(tmp_path):
    with in_thread(tmp_path) as server:
        client, at = server.client, ("--store", tmp_path)
        job = client.submit(prompts(100), options=JobOptions(shard_size=10))

        def hold(shard, holder, age=-60, **pace):
            lease = claim(client, job, shard, holder=holder)
            if pace:
                lease.report(Report(pace=Pace(at=time.time() - age, tokens_a_line=60, **pace)))
                lease.write()

        hold(0, "of the first release")
        assert client.status(job).seconds_left is None
        hold(1, "a", tokens_a_second=10, tokens_left=300)
        hold(2, "a", tokens_a_second=10, tokens_left=300)
        assert client.status(job).seconds_left == (8 * 600 + 600) / 20
        hold(3, "b", tokens_a_second=30)
        assert json.loads(command("status", job, "--json", *at).stdout)["seconds_left"] == 90
        assert "Time left: about 0:01:30." in command("status", job, *at).stdout
        assert server.api.batches.retrieve(job).seconds_left == 90
        assert all("1 min 30 s" in server.http.get(it).text for it in ("/", f"/jobs/{job}"))
        hold(4, "slow", tokens_a_second=0.5)
        assert client.status(job).seconds_left == 600 / 0.5
        hold(5, "with long leases", age=100, tokens_a_second=0.25)
        assert client.status(job).seconds_left == pytest.approx(600 / 0.25 - 100, abs=10)


def test_the_real_engine_gives_a_time_before_any_line_has_ended(client, tmp_path):
    model = str(tiny_model(tmp_path / "model", max_position_embeddings=1 << 17))
    endless = {"model": model, "prompt": "a", "n": 2, "max_tokens": 100_000, "ignore_eos": True}
    job = client.submit([endless])
    server = EngineServer(MachineOptions("cpu", threads=1))
    with running(client, server, lease_seconds=30, checkpoint_seconds=0.2) as until:
        until(lambda: client.status(job).seconds_left)
        assert client.status(job).request_counts.completed == 0
