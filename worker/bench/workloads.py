"""Jobs of random tokens, which grow from a small scale for as long as there is time."""

import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], None]  # answers each prompt with this many tokens

_SCALES = (1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_GROWTH = 2.5  # of the time, from one scale to the next: attention grows faster than the lengths
_WARM_UP_REQUESTS = 8


class Workload(NamedTuple):
    name: str
    requests: int
    shared_tokens: int  # that all the prompts start with
    prompt_tokens: int  # each prompt's own
    output_tokens: int

    @property
    def length(self) -> int:
        return self.shared_tokens + self.prompt_tokens + self.output_tokens

    def scaled(self, scale: float) -> "Workload":
        return self._replace(
            shared_tokens=int(self.shared_tokens * scale),
            prompt_tokens=max(1, int(self.prompt_tokens * scale)),
            output_tokens=max(2, int(self.output_tokens * scale)),
        )

    def prompts(self, vocabulary: int) -> Prompts:
        """Each workload and scale has its own, so that none is cached by the one before."""
        dice, ids = random.Random(repr(self)), range(vocabulary)
        shared = dice.choices(ids, k=self.shared_tokens)
        return [shared + dice.choices(ids, k=self.prompt_tokens) for _ in range(self.requests)]


class Timing(NamedTuple):
    workload: Workload
    seconds: float

    def describe(self) -> dict[str, Any]:
        rate = self.workload.requests * self.workload.output_tokens / self.seconds
        return self.workload._asdict() | {"seconds": self.seconds, "output_tokens_per_second": rate}


def standard_workloads(requests: int) -> list[Workload]:
    return [
        Workload("distinct", requests, 0, 1024, 1024),
        Workload("shared-prefix", requests, 2048, 128, 128),
    ]


def time_workload(workload: Workload, generate: Generate, vocabulary: int) -> Timing:
    prompts = workload.prompts(vocabulary)
    began = time.perf_counter()
    generate(prompts, workload.output_tokens)
    return Timing(workload, time.perf_counter() - began)


def warm_up(like: Workload) -> Workload:
    return like.scaled(_SCALES[0])._replace(name="warm-up", requests=_WARM_UP_REQUESTS)


def time_workloads(
    workloads: list[Workload], generate: Generate, vocabulary: int, context: int, seconds: float
) -> Iterator[Timing]:
    """Run them all at each scale in turn: the first whatever it takes, the others if they fit."""
    deadline = time.monotonic() + seconds
    time_workload(warm_up(workloads[0]), generate, vocabulary)
    for scale in _SCALES:
        scale_began = time.monotonic()
        for workload in (workload.scaled(scale) for workload in workloads):
            if workload.length <= context:
                yield time_workload(workload, generate, vocabulary)
        now = time.monotonic()
        if now + _GROWTH * (now - scale_began) > deadline:
            return
