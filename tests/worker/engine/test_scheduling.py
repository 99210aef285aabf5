"""The real engine around a toy model, whose every output is a checksum of the blocks it read."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.ops.sampler import ReferenceSampler
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.request import Completion, EngineRequest
from batchmill.worker.engine.sampling.sampler import Sampler
from batchmill.worker.engine.scheduling.scheduler import Scheduler
from batchmill.worker.models.config import read_config
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.generations import GREEDY, assert_nothing_held, tokens

CPU = torch.device("cpu")
WIDTH = 255
POISON = 254  # its keys are always NaN, and no output is this token
PRIME = 1_000_003


def entry(previous, token):
    return np.nan if token == POISON else (previous * 31 + token + 1) % PRIME


def following_tokens(prompt, count):
    """What the toy model predicts after each token of a prompt and of its own output."""
    history, predictions, last, total = list(prompt), [], 0, 0
    for position in range(len(prompt) + max(count - 1, 0)):
        last = entry(last, history[position])
        total += last
        predictions.append(total % POISON)
        if position + 1 == len(history):
            history.append(predictions[-1])
    return predictions


class ToyModel:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.cache = np.full((scheduler.cache.pool.size, BLOCK_TOKENS), np.nan)
        self.computed_tokens = 0
        self.is_short_of_memory = lambda: False
        self.flips_a_bit = lambda: False

    def forward(self, inputs, batch):
        for source, target in batch.copies:
            self.cache[target] = self.cache[source]
        readers = Counter(b for sequence in self.scheduler.running for b in sequence.blocks)
        sums = []
        for token, position, sequence in zip(
            inputs.tolist(), batch.positions, batch.sequence_of_row, strict=True
        ):
            table = batch.block_tables[sequence]
            block, slot = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
            node = self.scheduler.cache.prefixes._nodes.get(block)
            assert readers[block] == 1 and not (node and slot < len(node.tokens))
            history = self.cache[table].ravel()[:position]
            value = entry(history[-1] if position else 0, token)
            self.cache[block, slot] = np.nan if self.flips_a_bit() else value
            sums.append(history.sum() + self.cache[block, slot])
        self._allocate()
        self.computed_tokens += len(sums)
        return torch.tensor(sums)[batch.output_rows]

    def logits(self, sums):
        self._allocate()
        return -(torch.arange(WIDTH) - sums[:, None] % POISON).abs().float()

    def _allocate(self):
        if self.is_short_of_memory():
            raise MemoryError


@pytest.fixture
def toy(llama):
    config, tokenizer = read_config(llama), load_tokenizer(llama)

    def toy(blocks, budget, max_sequences, overlap):
        scheduler = Scheduler(CacheManager(blocks), budget, max_sequences)
        model = ToyModel(scheduler)
        sampler = Sampler(model.logits, ReferenceSampler(WIDTH), WIDTH, CPU)
        executor = Executor(model.forward, sampler, CPU)
        return Engine(scheduler, executor, config, tokenizer, overlap), model

    return toy


def random_generation(dice):
    prompt = tokens(140, dice.randrange(2))[: dice.choice([0, 1, 31, 32, 33, 64, 75, 140])]
    prompt += [dice.randrange(3) for _ in range(dice.choice([0, 1, 5, 40]) or not prompt)]
    max_tokens = dice.choice([0, 1, 2, 30, 100])
    if max_tokens and dice.random() < 0.1:
        prompt.insert(dice.randrange(len(prompt)), POISON)
    return EngineRequest(
        prompt,
        max_tokens,
        GREEDY,
        stop_token_ids=frozenset(range(dice.choice([0, 0, 20]))),
        prompt_logprobs=dice.choice([None, None, 1]),
    )


def assert_books_balance(scheduler):
    held = Counter(block for sequence in scheduler.running for block in sequence.blocks)
    held.update(s.pending_copy[0] for s in scheduler.running if s.pending_copy)
    pool = scheduler.cache.pool
    assert [pool.references(block) for block in range(pool.size)] == [
        held[block] for block in range(pool.size)
    ]
    assert pool.available == pool.size - len(held)


def assert_right(generation, outcome, capacity, short_of_memory):
    prompt = generation.prompt
    if not isinstance(outcome, Completion):
        too_long = len(prompt) + max(generation.max_tokens - 1, 0) > capacity
        excuses = {
            "out_of_memory": too_long or short_of_memory,
            "non_finite_logits": POISON in prompt,
        }
        assert excuses[outcome.code], outcome
        return
    assert POISON not in prompt
    predictions = following_tokens(prompt, generation.max_tokens)
    answer = predictions[len(prompt) - 1 :][: generation.max_tokens]
    stops = [place + 1 for place, t in enumerate(answer) if t in generation.stop_token_ids]
    assert outcome.tokens == answer[: min(stops, default=None)]
    if generation.prompt_logprobs:
        assert [s.top_ids[0] for s in outcome.prompt_logprobs] == predictions[: len(prompt) - 1]


def run_scenario(toy, seed, overlap, jobs):
    dice = random.Random(seed)
    blocks, budget = dice.choice([3, 6, 9, 14, 40]), dice.choice([5, 33, 200])
    engine, model = toy(blocks, budget, dice.choice([2, 5]), overlap)
    shortage = dice.choice([0, 0, 0.01])
    model.is_short_of_memory = lambda: dice.random() < shortage
    countdown = iter(range(dice.randrange(1000), -(10**9), -1))
    model.flips_a_bit = lambda: next(countdown) == 0

    generations = [replace(random_generation(dice), job=jobs[n % len(jobs)]) for n in range(12)]
    arrivals, cancelled, outcomes = list(enumerate(generations)), set(), {}
    idle_steps = 0

    def maybe_cancel():
        key = dice.randrange(len(generations))
        if dice.random() < 0.01 and key not in dict(arrivals):
            cancelled.add(key)
            engine.cancel(key)

    while arrivals or engine.busy:
        while arrivals and (dice.random() < 0.3 or not engine.busy):
            engine.add(*arrivals.pop())
        maybe_cancel()
        in_flight = [sequence for sequence in engine.scheduler.running if sequence.in_flight]
        chunks = engine.plan()
        assert all(sequence.in_flight for sequence in in_flight), "pre-empted in flight"
        assert sum(end - start for _, start, end in chunks) <= budget
        idle_steps = 0 if chunks or not engine.busy else idle_steps + 1
        assert idle_steps <= overlap, "stalled"
        maybe_cancel()
        engine.run(chunks)
        assert_books_balance(engine.scheduler)
        assert model.computed_tokens < 20_000, "going round in circles"
        for key, outcome in engine.take_outcomes():
            assert key not in outcomes
            outcomes[key] = outcome

    assert_nothing_held(engine)
    assert outcomes.keys() | cancelled == set(range(len(generations)))
    for key, outcome in outcomes.items():
        assert_right(generations[key], outcome, blocks * BLOCK_TOKENS, bool(shortage))
    met = Counter(getattr(outcome, "code", "answer") for outcome in outcomes.values())
    return met + Counter(cancel=len(cancelled), preemption=engine.scheduler.preemptions)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
def test_no_history_leaks_a_block_misuses_one_or_stalls(toy, overlap):
    mixes = ["a", "a", "ab", "aaabc", "abcdefg"]  # the job of each arrival, in turn
    met = sum((run_scenario(toy, seed, overlap, mixes[seed % 5]) for seed in range(40)), Counter())
    assert met.keys() == {"answer", "cancel", "preemption", "non_finite_logits", "out_of_memory"}


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
@pytest.mark.parametrize("scored", [None, 1], ids=["answered", "scored"])
def test_each_distinct_prefix_token_is_computed_about_once(toy, scored, overlap):
    instructions = tokens(101, seed=0)
    prompts = [
        instructions + tokens(50, seed=question) + tokens(9, seed=100 + 4 * question + ending)
        for question in range(1, 9)
        for ending in range(4)
    ]
    random.Random(0).shuffle(prompts)
    engine, model = toy(blocks=200, budget=256, max_sequences=64, overlap=overlap)
    engine.generate([EngineRequest(p, 1, GREEDY, prompt_logprobs=scored) for p in prompts])
    distinct = len({tuple(p[: end + 1]) for p in prompts for end in range(len(p))})
    assert distinct <= model.computed_tokens <= distinct + len(prompts)


def test_an_overlapped_step_starts_before_the_last_one_is_read(toy):
    engine, model = toy(blocks=4, budget=16, max_sequences=4, overlap=True)
    engine.add(0, EngineRequest([5, 6, 7], 10, GREEDY))
    engine.run(engine.plan())
    for step in range(9):
        ((sequence, start, end),) = chunks = engine.plan()
        assert (len(sequence.tokens), start, end) == (3 + step, 3 + step, 4 + step)
        engine.run(chunks)
    engine.run(engine.plan())
    assert not engine.busy and model.computed_tokens == 12
