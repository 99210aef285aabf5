"""Stored answers can be repeated only while a seed keeps its random numbers."""

import numpy as np

from batchmill.worker.engine.request import EngineRequest, SamplingParams
from batchmill.worker.engine.sampling.table import SamplingTable

# A seed, a token's place, and its random number times 2**24.
RELEASED = [
    (0, 0, 10946269),
    (0, 1, 2791669),
    (7, 100000, 665431),
    (-1, 3, 190964),
    (18446744073709551621, 2, 10972523),
    (9223372036854775808, 31, 13212915),
]


def test_seeds_keep_the_random_numbers_of_the_first_release():
    seeds, places, numbers = zip(*RELEASED, strict=True)
    table, indices = SamplingTable(), np.arange(len(seeds)) * 50
    for index, seed in zip(indices, seeds, strict=True):
        table.add(index, EngineRequest([1], 1, SamplingParams(seed=seed)), None)
    _, batch = table.batch(indices, np.array(places))
    assert (batch.settings[-1] * 2**24).tolist() == list(numbers)
