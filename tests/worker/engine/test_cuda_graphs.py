"""Which steps are replayed, at what size, and in how much memory. A CPU runs them afresh."""

import pytest

from batchmill.worker.engine.model_runner import cuda_graphs
from testkit.generations import bits, greedy, tokens
from testkit.sabotage import before_attention


@pytest.fixture
def steps_of(start):
    """Runs requests with graphs, expects the plain bits, and returns each step's batch."""

    def steps_of(requests, **machine):
        steps = []
        factory = before_attention(lambda qkv, batch: steps.append(batch))
        engine = start(factory=factory, graphs=True, kv_cache_mb=32, **machine)
        steps.clear()
        found = bits(engine.generate(requests))
        assert found == bits(start(kv_cache_mb=32, **machine).generate(requests))
        return list(dict.fromkeys(steps))

    return steps_of


def shapes(steps):
    return [(len(batch.positions), len(batch.block_tables)) for batch in steps]


def test_steps_of_every_size_read_the_same_buffers(steps_of):
    steps = steps_of([greedy([5 + index], 1 + index) for index in range(12)])
    assert set(shapes(steps)) == {(8, 8), (32, 32)}
    assert len({tuple(t.data_ptr() for t in vars(batch).values()) for batch in steps}) == 1


def test_prompts_beside_decoding_are_replayed_up_to_the_largest_size(steps_of):
    requests = [greedy(tokens(150, seed), 2) for seed in range(22)]
    steps = steps_of(requests, max_batch_tokens=2100, max_sequences=24)
    # Too large a step is not padded. Then 14 sequences decode beside 8 prompts.
    assert shapes(steps) == [(2100, 14), (1280, 24), (8, 8)]
    assert len(steps[1].output_rows) == 24


def test_a_step_with_more_outputs_than_sequences_is_not_replayed(steps_of):
    steps = steps_of([greedy(tokens(20, seed=0), 2, prompt_logprobs=0)], max_sequences=4)
    assert shapes(steps) == [(20, 1), (8, 4)]


def test_tables_take_bounded_memory_and_wider_ones_are_not_replayed(steps_of, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_TABLE_ENTRIES", 64)
    steps = steps_of([greedy(tokens(100, seed=0), 2)], max_batch_tokens=128, max_sequences=32)
    assert shapes(steps) == [(100, 1), (8, 8)]
    assert steps[1].block_tables.untyped_storage().nbytes() == 64 * 4


def test_thousands_of_sequences_add_no_sizes(start, monkeypatch):
    recorded = []
    monkeypatch.setattr(cuda_graphs, "record", lambda steps, _: recorded.extend(steps) or steps)
    start(graphs=True, max_sequences=4096)
    assert len(recorded) == 20
