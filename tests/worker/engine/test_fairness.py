"""Jobs share one engine. Time is counted in steps, and every answer keeps its bits."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from batchmill.kernels.interface import BLOCK_TOKENS
from testkit.generations import assert_nothing_held, bits, greedy, tokens, varied_generations
from testkit.models import tiny_model

loops = pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])


class Jobs:
    """Drives an engine, and counts what each job gets."""

    def __init__(self, engine, max_sequences=None):
        self.engine = engine
        engine.scheduler.max_sequences = max_sequences or engine.scheduler.max_sequences
        self.outcomes = {}
        self.computed = Counter()
        self._keys = count()

    def add(self, job, generations, share=1):
        keys = [next(self._keys) for _ in generations]
        for key, generation in zip(keys, generations, strict=True):
            self.engine.add(key, replace(generation, job=job, share=share))
        return keys

    def step(self, times=1):
        for _ in range(times):
            chunks = self.engine.plan()
            for sequence, start, end in chunks:
                self.computed[sequence.request.job] += end - start
            self.engine.run(chunks)
            self.outcomes.update(self.engine.take_outcomes())

    def finish(self, keys, within):
        for _ in range(within):
            self.step()
            if self.outcomes.keys() >= set(keys):
                return [self.outcomes[key] for key in keys]
        pytest.fail(f"{len(set(keys) - self.outcomes.keys())} are unanswered after {within} steps")

    def running(self):
        return Counter(sequence.request.job for sequence in self.engine.scheduler.running)


def lines(number, prompt, output, first_seed=0):
    return [greedy(tokens(prompt, first_seed + seed), output) for seed in range(number)]


SMALL = lines(1, prompt=40, output=2, first_seed=900)
SCARCE = {  # what the large job fills: the machine, the most sequences, and its lines
    "sequences": ({}, 4, lines(8, prompt=5, output=60)),
    "cache": ({"kv_cache_mb": 1}, None, lines(12, prompt=250, output=60)),
    "step, with prompts": ({"max_batch_tokens": 16}, None, lines(2, prompt=450, output=1)),
    "step, with answers": ({"max_batch_tokens": 8}, None, lines(9, prompt=1, output=60)),
}


@loops
@pytest.mark.parametrize("scarce", SCARCE)
def test_a_small_job_ends_at_once_behind_a_large_one(start, scarce, overlap):
    machine, max_sequences, large = SCARCE[scarce]
    jobs = Jobs(start(overlap=overlap, **machine), max_sequences)
    waiting = jobs.add("large", large)
    jobs.step(12)
    small = jobs.finish(jobs.add("small", SMALL), within=18)
    assert not jobs.outcomes.keys() & set(waiting), "it had room only because a line ended"
    together = [*jobs.finish(waiting, within=300), *small]
    assert_nothing_held(jobs.engine)
    assert bits(together) == bits(start().generate([*large, *SMALL]))


@loops
def test_jobs_that_preempt_each_other_keep_their_bits(start, overlap):
    generations = varied_generations()
    jobs = Jobs(start(kv_cache_mb=1, max_batch_tokens=64, overlap=overlap), max_sequences=6)
    keys = []
    for job in "abc":
        keys += jobs.add(job, generations)
        jobs.step(9)
    assert jobs.engine.scheduler.preemptions
    assert bits(jobs.finish(keys, within=500)) == 3 * bits(start().generate(generations))


def test_two_large_jobs_halve_the_batch_and_stop_preempting(start):
    jobs = Jobs(start(), max_sequences=8)
    jobs.add("long", lines(20, prompt=5, output=400))
    jobs.step(5)
    short = jobs.add("short", lines(40, prompt=5, output=4, first_seed=100))
    jobs.step(2)
    assert jobs.running() == {"long": 4, "short": 4}
    jobs.finish(short, within=40)
    assert jobs.engine.scheduler.preemptions == 4
    jobs.step()
    assert jobs.running() == {"long": 8}


def test_large_jobs_that_fill_the_cache_compute_little_twice(start):
    jobs, dice, needed = Jobs(start(kv_cache_mb=2, max_batch_tokens=256)), random.Random(2), 0
    keys = []
    for line in range(60):
        prompt, output = dice.randrange(100, 300), dice.randrange(20, 200)
        keys += jobs.add(f"job {line % 4}", lines(1, prompt, output, first_seed=line))
        needed += prompt + output
    jobs.finish(keys, within=3000)
    assert jobs.computed.total() < 1.2 * needed


def test_a_job_that_waits_for_a_time_slice_does_not_hold_up_a_small_one(start, tmp_path):
    # No instruction set pads heads of 32, so the cache holds as many tokens on every machine.
    model = tiny_model(tmp_path, max_position_embeddings=2048, head_dim=32)
    jobs = Jobs(start(model, kv_cache_mb=2))
    capacity = jobs.engine.scheduler.cache.pool.size * BLOCK_TOKENS
    jobs.add("longest", lines(1, prompt=capacity - 400, output=300))
    jobs.step(3)
    jobs.add("waiting", lines(1, prompt=400, output=5, first_seed=1))
    jobs.step(60)
    assert jobs.running() == {"longest": 1}
    jobs.finish(jobs.add("small", SMALL), within=4)


def test_a_large_job_has_all_that_small_ones_leave(start):
    jobs = Jobs(start(), max_sequences=16)
    jobs.add("large", lines(30, prompt=5, output=200))
    for name in "abc":
        jobs.add(name, lines(1, prompt=5, output=50, first_seed=ord(name)))
    jobs.step()
    assert jobs.running() == {"large": 13, "a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize(
    ("machine", "max_sequences", "large", "crowd"),
    [
        ({}, 4, lines(2, prompt=5, output=50), 8),
        ({"max_batch_tokens": 32}, None, lines(1, prompt=200, output=20), 4),
        ({"kv_cache_mb": 1}, None, lines(1, prompt=490, output=20), 40),
    ],
    ids=["sequences", "step", "cache"],
)
def test_an_endless_crowd_of_small_jobs_does_not_starve_a_large_one(
    start, machine, max_sequences, large, crowd
):
    jobs = Jobs(start(**machine), max_sequences)
    small, waiting = [], None
    for step in range(200):
        while len(set(small) - jobs.outcomes.keys()) < crowd:
            line = lines(1, prompt=40, output=2 + len(small) % 5, first_seed=100 + len(small))
            small += jobs.add(f"small {len(small)}", line)
        if step == 3:
            waiting = jobs.add("large", large)
        jobs.step()
        if waiting and jobs.outcomes.keys() >= set(waiting):
            break
    assert jobs.outcomes.keys() >= set(waiting)
    assert len(jobs.outcomes) > crowd + len(large), "the crowd was starved instead"


@loops
def test_more_jobs_than_sequences_take_time_slices(start, overlap):
    jobs = Jobs(start(overlap=overlap), max_sequences=2)
    long = lines(2, prompt=5, output=100)
    keys = [key for job, line in zip("ab", long, strict=True) for key in jobs.add(job, [line])]
    jobs.step()
    jobs.finish(jobs.add("small", SMALL), within=40)
    assert bits(jobs.finish(keys, within=100)) == bits(start().generate(long))
    assert jobs.engine.scheduler.preemptions <= 4


def test_a_shared_prefix_counts_once_against_a_jobs_share(start):
    jobs = Jobs(start(kv_cache_mb=2), max_sequences=16)
    jobs.add("large", lines(16, prompt=5, output=50))
    jobs.step(2)
    stem = tokens(10 * 32, seed=50)
    jobs.add("questions", [greedy(stem + tokens(3, seed), 20) for seed in range(8)])
    jobs.step(3)
    assert jobs.running() == {"large": 8, "questions": 8}


@pytest.mark.parametrize(
    ("machine", "max_sequences", "work"),
    [
        ({}, 10, lines(20, prompt=5, output=60)),
        ({"max_batch_tokens": 16}, None, lines(4, prompt=400, output=1)),
        ({"max_batch_tokens": 16}, None, lines(80, prompt=16, output=0)),
    ],
    ids=["sequences", "step, with long prompts", "step, with whole prompts"],
)
def test_jobs_get_the_engine_by_their_shares(start, machine, max_sequences, work):
    jobs = Jobs(start(**machine), max_sequences)
    other = [replace(it, prompt=it.prompt[::-1]) for it in work]
    keys = jobs.add("normal", work)
    jobs.step(2)
    keys += jobs.add("high", other, share=4)
    jobs.step(5)
    jobs.computed.clear()
    jobs.step(40)
    assert jobs.computed["high"] / jobs.computed["normal"] == pytest.approx(4, rel=0.25)
    together = jobs.finish(keys, within=400)
    assert_nothing_held(jobs.engine)
    alone = start().generate(work + other)
    assert bits(together) == bits(alone)
