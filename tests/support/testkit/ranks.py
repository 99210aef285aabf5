"""Runs a model split over ranks, with a thread for each."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from batchmill.worker.layers.parallel import Rank
from batchmill.worker.loader.load import load_model
from testkit.forward import logits_of


def load_ranks(folder, backend, count):
    barrier, slots = threading.Barrier(count, timeout=120), [None] * count

    def rank(index):
        def gather(tensor):
            slots[index] = tensor
            barrier.wait()
            gathered = torch.stack(slots)
            barrier.wait()
            return gathered

        return Rank(index, count, gather)

    return [load_model(folder, backend, rank=rank(index)) for index in range(count)]


def run_ranks(models, prompts):
    """The last prompt's logits, on which all the ranks must agree."""
    with ThreadPoolExecutor(len(models)) as pool:
        first, *others = pool.map(lambda model: logits_of(model, prompts)[-1], models)
    assert all(torch.equal(first, other) for other in others)
    return first
