"""--max-sequences takes effect whatever the other limits default to."""

import pytest
import torch

from batchmill.worker.engine.rank_startup import step_limits
from batchmill.worker.engine.request import EngineRequest, SamplingParams
from batchmill.worker.engine.settings import MachineOptions


@pytest.mark.parametrize(
    ("device", "options", "limits"),
    [
        ("cpu", {}, (768, 256)),
        ("cuda", {}, (8192, 1024)),
        ("cuda", {"max_sequences": 10_000}, (20_000, 10_000)),
        ("cuda", {"max_batch_tokens": 64}, (64, 64)),
    ],
)
def test_the_token_budget_has_room_for_every_sequence(device, options, limits):
    assert step_limits(MachineOptions(**options), torch.device(device)) == limits


@pytest.mark.parametrize("limit", [3, 800])
def test_so_many_sequences_run_at_once(start, monkeypatch, limit):
    engine, running = start(max_sequences=limit, kv_cache_mb=None), []
    schedule = engine.scheduler.schedule

    def counting(*arguments):
        running.append(len(engine.scheduler.running))
        return schedule(*arguments)

    monkeypatch.setattr(engine.scheduler, "schedule", counting)
    greedy = SamplingParams(temperature=0)
    engine.generate([EngineRequest([1 + n % 200], 6, greedy) for n in range(limit + 5)])
    assert max(running) == limit
