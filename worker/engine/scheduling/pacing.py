"""Spaces out the starts of long answers, when the cache is what limits the batch.

Answers of one length that start together also end together. The cache must hold them all at their
longest, and is far from full until then. Evenly spaced, they keep it full.
"""

from batchmill.kernels.interface import BLOCK_TOKENS


def steps_between_starts(prompt: int, output: int, waiting: int, room: int, places: int) -> float:
    """For sequences with so many tokens of their own, in a cache with `room` for so many.

    Filling the batch slowly costs about the time of one answer, so the gain must be more.
    """
    prompt += BLOCK_TOKENS // 2  # its last block is half empty
    together = min(places, room / (prompt + output))
    spaced = min(places, room / (prompt + output / 2))
    return output / spaced if waiting / together > waiting / spaced + 1 else 0.0
