"""The memory plan counts every kind of state."""

import random
from types import SimpleNamespace

import pytest
import torch

from batchmill.worker.engine.model_runner.cache_size import MB, cache_sizes
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.layers.block import StateKind


def plan(units, room, window=1024, device="cuda"):
    """`units` are the bytes of a block, a window's block and a slot."""
    states = [
        SimpleNamespace(kind=kind, unit_bytes=size, window=window * (kind is StateKind.WINDOW))
        for kind, size in zip(StateKind, units, strict=True)
        if size
    ]
    info = SimpleNamespace(context_length=262144)
    model = SimpleNamespace(device=torch.device(device), states=states, info=info)
    return cache_sizes(model, MachineOptions(), room, 512, 8192)


def test_the_pools_fit_their_room_and_none_is_empty():
    dice, planned = random.Random(0), 0
    for _ in range(2000):
        units = [
            dice.choice([0, dice.randrange(1, 200 * MB), dice.randrange(1, MB)]) for _ in "123"
        ]
        room, device = int(2 ** dice.uniform(20, 37)), dice.choice(["cpu", "cuda"])
        try:
            sizes = plan(units, room, dice.choice([1, 128, 4096]), device)
        except ModelUnavailable:
            assert units[0] + units[1] + 3 * units[2] > room // (2 if device == "cpu" else 1)
            continue
        planned += 1
        assert sum(count * size for count, size in zip(sizes, units, strict=False)) <= room
        assert sizes.blocks > 0 and bool(sizes.window_blocks) == bool(units[1])
        assert sizes.slots >= 3 if units[2] else sizes.slots == 0
    assert planned > 1000


def test_windows_leave_room_for_a_longer_request():
    block, window_block = 2560 << 10, 25 * MB  # of gemma-4-31B
    sizes = plan([block, window_block, 0], 16384 * MB)
    assert sizes.blocks > 2.5 * 16384 * MB / (block + window_block)


def test_state_that_does_not_fit_is_refused_by_its_size():
    with pytest.raises(ModelUnavailable, match=r"one sequence is 434\.0 MB"):
        plan([2 * MB, 0, 144 * MB], 400 * MB)


def test_a_cpu_with_room_has_slots_for_64_sequences():
    assert plan([256 << 10, 0, 74 * MB], 200_000 * MB, device="cpu").slots == 160
