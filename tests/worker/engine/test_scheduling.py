"""The real engine around a toy model, whose every output is a checksum of the state it read."""

import os
import random
from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch

from batchmill.kernels.interface import BLOCK_TOKENS, WINDOW_TILE
from batchmill.kernels.ops.sampler import ReferenceSampler
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.kv_cache.prefix_cache import TOKEN_BYTES
from batchmill.worker.engine.kv_cache.sizes import CacheSizes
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
WINDOW = 20
STATES = {"full": "", "window": "w", "recurrent": "r", "all": "wr"}
every_state = pytest.mark.parametrize("kinds", STATES.values(), ids=STATES)
loops = pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])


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
        # These start as wrong numbers: a NaN would only get the sequence a second try.
        windows, slots = scheduler.cache.windows, scheduler.cache.slots
        self.windows = windows and np.full((windows.pool.size, BLOCK_TOKENS), 7.0)
        self.states = slots and np.full(slots.pool.size, 7.0)
        self.computed_tokens = 0
        self.is_short_of_memory = lambda: False
        self.flips_a_bit = lambda: False

    def forward(self, inputs, batch):
        for source, target in batch.copies:
            self.cache[target] = self.cache[source]
        for source, target in batch.window_copies:
            self.windows[target] = self.windows[source]
        if self.states is not None:
            read, written = batch.state_slots.T
            assert len(set(written)) == len(written) and not set(written) & set(read)
        readers = Counter(b for sequence in self.scheduler.running for b in sequence.blocks)
        sums = []
        for token, position, sequence in zip(
            inputs.tolist(), batch.positions, batch.sequence_of_row, strict=True
        ):
            table = batch.block_tables[sequence]
            block, slot = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
            node = self.scheduler.cache.prefixes._nodes.get(block)
            assert readers[block] == 1 and not (node and slot < len(node.tokens) // TOKEN_BYTES)
            history = self.cache[table].ravel()[:position]
            value = entry(history[-1] if position else 0, token)
            self.cache[block, slot] = np.nan if self.flips_a_bit() else value
            history = np.append(history, self.cache[block, slot])
            sums.append(history.sum())
            if self.windows is not None:
                sums[-1] += self._window_error(batch.window_tables[sequence], history, value)
            if self.states is not None:
                starts = position == batch.positions[batch.first_rows[sequence]]
                sums[-1] += self._state_error(*batch.state_slots[sequence], starts, history, value)
        self._allocate()
        self.computed_tokens += len(sums)
        return torch.tensor(sums)[batch.output_rows]

    def _window_error(self, table, history, value):
        position = len(history) - 1
        place = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
        self.windows[place] = np.nan if self.flips_a_bit() else value
        first = max(position + 1 - WINDOW, 0) // WINDOW_TILE * WINDOW_TILE
        return np.abs(self.windows[table].ravel()[first : position + 1] - history[first:]).sum()

    def _state_error(self, read, written, starts_chunk, history, value):
        before = self.states[read if starts_chunk else written] if len(history) > 1 else 0
        self.states[written] = np.nan if self.flips_a_bit() else before + value
        return self.states[written] - history.sum()

    def logits(self, sums):
        self._allocate()
        return -(torch.arange(WIDTH) - sums[:, None] % POISON).abs().float()

    def _allocate(self):
        if self.is_short_of_memory():
            raise MemoryError


@pytest.fixture
def toy(llama):
    config, tokenizer = read_config(llama), load_tokenizer(llama)

    def toy(blocks, budget, max_sequences, overlap, kinds="", window_blocks=None, slots=160):
        windows = (window_blocks or blocks, WINDOW) if "w" in kinds else (0, 0)
        sizes = CacheSizes(blocks, windows[0], slots if "r" in kinds else 0, windows[1])
        scheduler = Scheduler(CacheManager(sizes), budget, max_sequences)
        model = ToyModel(scheduler)
        sampler = Sampler(model.logits, ReferenceSampler(WIDTH), WIDTH, CPU)
        executor = Executor(model.forward, sampler, CPU)
        return Engine(scheduler, executor, config, tokenizer, overlap), model

    return toy


def random_generation(dice):
    prompt = tokens(170, dice.randrange(2))[: dice.choice([0, 1, 31, 32, 33, 64, 75, 140, 170])]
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
    cache, running = scheduler.cache, scheduler.running
    holdings = {
        cache: lambda s: [*s.blocks, *(s.pending_copy or ())[:1]],
        cache.windows: lambda s: [*s.window_blocks[s.window_start :], *(s.window_copy or ())[:1]],
        cache.slots: lambda s: s.state_slots,
    }
    for kind in filter(None, holdings):
        held, pool = Counter(item for s in running for item in holdings[kind](s)), kind.pool
        held.update(kind.pinned if kind is cache.windows else ())
        assert [pool.references(item) for item in range(pool.size)] == [
            held[item] for item in range(pool.size)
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


def run_scenario(toy, seed, overlap, jobs, kinds):
    dice = random.Random(seed)
    blocks, budget = dice.choice([3, 6, 9, 14, 40]), dice.choice([5, 33, 200])
    others = dice.choice([3, 5, 6, 9, 30]), dice.choice([3, 5, 8, 30])
    engine, model = toy(blocks, budget, dice.choice([2, 5]), overlap, kinds, *others)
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
        assert_right(generations[key], outcome, engine.scheduler.cache.capacity, bool(shortage))
    met = Counter(getattr(outcome, "code", "answer") for outcome in outcomes.values())
    return met + Counter(cancel=len(cancelled), preemption=engine.scheduler.preemptions)


@every_state
@loops
def test_no_history_leaks_a_block_or_slot_misuses_one_or_stalls(toy, overlap, kinds):
    mixes = ["a", "a", "ab", "aaabc", "abcdefg"]  # the job of each arrival, in turn
    seeds = range(int(os.environ.get("SCENARIOS", 20)))
    met = sum((run_scenario(toy, s, overlap, mixes[s % 5], kinds) for s in seeds), Counter())
    assert met.keys() == {"answer", "cancel", "preemption", "non_finite_logits", "out_of_memory"}


@every_state
@loops
@pytest.mark.parametrize("scored", [None, 1], ids=["answered", "scored"])
def test_each_distinct_prefix_token_is_computed_about_once(toy, scored, overlap, kinds):
    instructions = tokens(101, seed=0)
    prompts = [
        instructions + tokens(50, seed=question) + tokens(9, seed=100 + 4 * question + ending)
        for question in range(1, 9)
        for ending in range(4)
    ]
    random.Random(0).shuffle(prompts)
    engine, model = toy(blocks=200, budget=256, max_sequences=64, overlap=overlap, kinds=kinds)
    engine.generate([EngineRequest(p, 1, GREEDY, prompt_logprobs=scored) for p in prompts])
    distinct = len({tuple(p[: end + 1]) for p in prompts for end in range(len(p))})
    assert distinct <= model.computed_tokens <= distinct + len(prompts)


@loops
def test_choices_share_their_prompt_when_there_are_few_slots(toy, overlap):
    prompts = [tokens(60, seed) for seed in range(12)]
    engine, model = toy(100, 512, 64, overlap, kinds="r", slots=20)
    engine.generate([EngineRequest(p, 10, GREEDY) for p in prompts for _ in range(4)])
    assert model.computed_tokens == 12 * (59 + 4 * 10)


def test_a_fork_that_was_found_late_is_computed_again_only_once(toy):
    engine, _ = toy(100, 256, 8, overlap=False, kinds="r")
    requests = [EngineRequest([*tokens(70, seed=0), ending, 9], 1, GREEDY) for ending in range(4)]
    assert [engine.generate([r])[0].cached_tokens for r in requests] == [0, 0, 70, 70]


@loops
def test_a_sequence_far_longer_than_the_window_pool_runs_without_preemption(toy, overlap):
    engine, _ = toy(16, 200, 4, overlap, kinds="w", window_blocks=5)
    request = EngineRequest(tokens(300, seed=0), 200, GREEDY)
    assert_right(request, engine.generate([request])[0], capacity=512, short_of_memory=False)
    assert not engine.scheduler.preemptions


@loops
def test_a_prefix_keeps_its_window_while_those_that_run_are_far_past_it(toy, overlap):
    prompts = [tokens(130, seed=0) + tokens(200, seed) for seed in range(1, 7)]
    engine, _ = toy(200, 200, 2, overlap, kinds="w", window_blocks=16)
    outcomes = engine.generate([EngineRequest(prompt, 70, GREEDY) for prompt in prompts])
    assert [outcome.cached_tokens // BLOCK_TOKENS for outcome in outcomes] == [0, *[4] * 5]


def test_jobs_share_the_window_pool_when_it_is_the_scarce_one(toy):
    engine, _ = toy(4000, 512, 64, overlap=False, kinds="w", window_blocks=100)
    for first_key, job in (0, "a"), (100, "b"):
        for key in range(first_key, first_key + 40):
            engine.add(key, EngineRequest(tokens(70, key), 200, GREEDY, job=job))
        for _ in range(40):
            engine.run(engine.plan())
    running = Counter(sequence.request.job for sequence in engine.scheduler.running)
    assert running["b"] >= running.total() // 3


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


@loops
def test_sharers_of_a_prefix_are_adjacent_whatever_order_they_start_in(toy, overlap):
    engine, _ = toy(blocks=60, budget=256, max_sequences=16, overlap=overlap)
    topics = {key: (key % 2, key % 4) for key in range(12)}
    for key, (book, chapter) in topics.items():
        prompt = tokens(32, book) + tokens(32, 10 + chapter) + tokens(3, 20 + key)
        engine.add(key, EngineRequest(prompt, 9 + key * 5 % 12, GREEDY, job="abc"[key % 3]))
    for _ in range(7):
        engine.run(chunks := engine.plan())
    assert len(chunks) == len(topics)
    for depth, prefixes in (0, 2), (1, 4):
        blocks = [sequence.blocks[depth] for sequence in chunks.sequences]
        assert len(list(groupby(blocks))) == prefixes
