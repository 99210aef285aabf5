"""What the supervisor and an engine process say to each other. Plain data, without torch."""

from pathlib import Path
from typing import NamedTuple

from batchmill.worker.engine.request import EngineRequest, Outcome
from batchmill.worker.engine.settings import MachineOptions


class Load(NamedTuple):
    """The first message. Its reply is an Environment, a ModelError or a ModelUnavailable."""

    folder: Path
    machine: MachineOptions
    quantize: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None


class Follow(NamedTuple):
    """The first message to a further rank. Its reply is `Loaded`, or as Load's; batches follow."""

    load: Load
    rank: int
    port: int  # where the ranks meet


class Loaded(NamedTuple):
    fallbacks: list[str]
    warnings: list[str]


class Add(NamedTuple):
    key: int
    request: EngineRequest


class Cancel(NamedTuple):
    key: int


class StepReport(NamedTuple):
    """Sent ahead of a step, so that the supervisor knows whom to suspect if it never ends."""

    ended: list[tuple[int, Outcome]]
    starting: list[int]  # keys that are about to be computed for the first time
    computed: dict[int, tuple[int, int]] | None = None  # now and then: as `Engine.computed`
