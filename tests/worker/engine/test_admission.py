"""Admission by expected length: long answers are computed once, and the cache is not left idle."""

import random
from typing import NamedTuple

import pytest
import torch

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.ops.sampler import ReferenceSampler
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.kv_cache.sizes import CacheSizes
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.sampling.sampler import Sampler
from batchmill.worker.engine.scheduling.forecast import peak_growth
from batchmill.worker.engine.scheduling.scheduler import Scheduler
from batchmill.worker.models.config import read_config
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.generations import GREEDY, tokens

CPU = torch.device("cpu")
BLOCKS, WIDTH, END = 120, 288, 0
PROMPT, HUGE = 20, 490


class Cost(NamedTuple):
    steps: float  # over those of a cache that is full from the first step to the last
    tokens: float  # over those of computing each once


@pytest.fixture
def counting(llama):
    """An engine whose model counts down: a prompt's last token is the length of its answer."""
    config, tokenizer = read_config(llama), load_tokenizer(llama)

    def logits(last_tokens):
        return torch.nn.functional.one_hot(last_tokens.long() - 1, WIDTH).float()

    def counting(overlap=True, blocks=BLOCKS):
        sampler = Sampler(logits, ReferenceSampler(WIDTH), WIDTH, CPU)
        executor = Executor(lambda ids, batch: ids[batch.output_rows], sampler, CPU)
        scheduler = Scheduler(CacheManager(CacheSizes(blocks)), 512, 128)
        return Engine(scheduler, executor, config, tokenizer, overlap)

    return counting


def answer_of(length, seed, max_tokens=None, prompt=PROMPT, job=""):
    """Without `max_tokens`, nothing can stop it before its length."""
    stops = frozenset([END] if max_tokens else [])
    prompt = [*tokens(prompt - 1, seed), length]
    return EngineRequest(prompt, max_tokens or length, GREEDY, stop_token_ids=stops, job=job)


def cost(engine, lengths, max_tokens=None):
    for key, length in enumerate(lengths):
        engine.add(key, answer_of(length, key, max_tokens))
    steps = computed = 0
    while engine.busy:
        chunks = engine.plan()
        steps, computed = steps + 1, computed + (chunks.ends - chunks.starts).sum()
        engine.run(chunks)
    assert [len(o.tokens) for _, o in sorted(engine.take_outcomes())] == lengths
    held = sum(-(-(PROMPT + n) // BLOCK_TOKENS) for length in lengths for n in range(length))
    fewest = held / engine.scheduler.cache.pool.size
    return Cost(steps / fewest, computed / sum(PROMPT + n - 1 for n in lengths))


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
def test_answers_of_a_known_length_are_computed_once_in_a_full_cache(counting, overlap):
    steps, computed = cost(counting(overlap), [200] * 120)
    assert computed <= 1 and steps < 1.3


def test_long_answers_that_stop_by_themselves_are_seldom_computed_twice(counting):
    dice = random.Random(0)
    lengths = [dice.randrange(150, 280) for _ in range(400)]
    steps, computed = cost(counting(blocks=480), lengths, HUGE)
    assert computed < 1.03 and steps < 1.6


def test_a_huge_max_tokens_reserves_no_room_for_short_answers(counting):
    dice = random.Random(0)
    steps, computed = cost(counting(), [dice.randrange(5, 40) for _ in range(1000)], HUGE)
    assert computed < 1.1 and steps < 1.35


def test_a_job_that_has_reserved_the_cache_gives_up_a_share(counting):
    engine = counting()
    for first_key, job in (0, "first"), (100, "second"):
        for key in range(first_key, first_key + 14):
            engine.add(key, answer_of(280, key, job=job))
        for _ in range(5):
            engine.run(engine.plan())
    jobs = [sequence.request.job for sequence in engine.scheduler.running]
    assert len(jobs) == BLOCKS // 10 and jobs.count("second") >= len(jobs) // 4


def test_the_forecast_is_the_peak_that_comes(counting):
    engine, dice = counting(), random.Random(0)
    for key in range(12):
        engine.add(key, answer_of(dice.randrange(20, 280), key, prompt=dice.randrange(1, 70)))
    engine.run(engine.plan())
    scheduler, pool = engine.scheduler, engine.scheduler.cache.pool
    indices = scheduler.table.run.nonzero()[0]
    assert len(indices) == 12
    forecasts = {steps: peak_growth(scheduler.table, indices, steps) for steps in (1, 9, 70, 300)}
    before, growth = pool.available, []
    while engine.busy:
        chunks = engine.plan()
        growth.append(before - pool.available)
        engine.run(chunks)
    assert forecasts == {steps: max(growth[:steps]) for steps in forecasts}
    assert len(set(forecasts.values())) > 2


def test_short_answers_that_wait_do_not_space_out_long_ones(counting):
    engine, lengths = counting(), [280] * 6 + [5] * 60  # all fit the cache together
    for key, length in enumerate(lengths):
        engine.add(key, answer_of(length, key))
    for _ in range(4):
        engine.run(engine.plan())
    assert len(engine.scheduler.running) == len(lengths)


def test_a_forecast_owes_nothing_to_the_last_sequence_at_its_index(counting):
    fresh, used = counting(), counting()
    used.generate([answer_of(9, 0, prompt=200)] * 2)  # the second shares blocks, and ends last
    forecasts = []
    for engine in fresh, used:
        engine.add(0, answer_of(40, 1))
        table = engine.scheduler.table
        waiting = table.sequences.nonzero()[0]
        table.expected_length[waiting] = PROMPT + 40
        forecasts.append(peak_growth(table, waiting, 50))
    assert forecasts == [1, 1]
