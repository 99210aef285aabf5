"""Work for an engine, and its outcomes in a form that compares bit for bit."""

from batchmill.worker.engine.request import Completion, EngineRequest, Mirostat, SamplingParams
from testkit.forward import random_tokens

GREEDY = SamplingParams(temperature=0)
SAMPLINGS = [
    GREEDY,
    SamplingParams(seed=1),
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9, min_p=0.01, seed=2),
    SamplingParams(repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={7: 3.0}, seed=3),
    SamplingParams(mirostat=Mirostat(tau=4.0, eta=0.2), seed=4),
]


def tokens(count, seed):
    """Random ones, and none special."""
    return [3 + token for token in random_tokens(count, seed, below=250)]


def greedy(prompt, max_tokens=8, **options):
    return EngineRequest(prompt, max_tokens, GREEDY, logprobs=2, **options)


def varied_generations(output_tokens=40):
    """Prompts that part ways inside a block, at a block's edge and past a tile of keys, sampled in
    every way. Some are scored, and some stop early."""
    stem = tokens(150, seed=0)
    shapes = [(150, 9), (150, 0), (141, 30), (128, 5), (64, 0), (45, 20), (45, 3), (0, 33), (1, 0)]
    return [
        EngineRequest(
            stem[:shared] + tokens(own, seed=1 + index),
            max_tokens=0 if index == 5 else output_tokens - index % 3,
            sampling=SAMPLINGS[index % len(SAMPLINGS)],
            min_tokens=2,
            stop_token_ids=frozenset(range(10, 40) if index % 4 == 3 else ()),
            logprobs=index % 3,
            prompt_logprobs=2 if index in (2, 5, 6) else None,
        )
        for index, (shared, own) in enumerate(shapes)
    ]


def bits(outcomes):
    """All that must repeat. A Python float holds a float32 exactly."""
    assert all(isinstance(outcome, Completion) for outcome in outcomes), outcomes
    return [(o.tokens, o.finish_reason, o.logprobs, o.prompt_logprobs) for o in outcomes]


def assert_nothing_held(engine):
    cache = engine.scheduler.cache
    assert not engine.busy and not engine.scheduler.running
    for pool in (kind.pool for kind in (cache, cache.windows, cache.slots) if kind):
        assert pool.available == pool.size
        assert not any(pool.references(block) for block in range(pool.size))
