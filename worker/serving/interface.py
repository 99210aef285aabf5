"""The interface between the shard runner and a model: checked requests in, OpenAI bodies out."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple, Protocol

from batchmill.jobs.endpoints.base import Request
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.settings import Environment


@dataclass(frozen=True, slots=True)
class PinnedModel:
    """A model at a fixed revision: equal values give equal weights."""

    name: str  # a hub id with an optional @revision, a folder, or s3://…
    revision: str  # the text of a `Pin`, which covers the base if there is one
    quantize: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None


class Answer(NamedTuple):
    """How a request ended. A body is an OpenAI completion, less the fields that the runner
    adds: `id`, `created`, `model` and `system_fingerprint`. Parts of it may be orjson's Fragments.
    """

    key: int
    outcome: dict[str, Any] | RequestFailed


class Progress(NamedTuple):
    """How far a request has come, in tokens, summed over its prompts and choices."""

    prompt: int  # computed, and not taken from the cache
    output: int
    max_output: int
    can_stop: bool  # before that


class ModelServer(Protocol):
    """Serves one model at a time, to one thread. Each submitted key is answered exactly once,
    whatever the engine does, unless it is cancelled first.

    `pin` and `load` raise ModelError or ModelUnavailable. `poll` raises ModelUnavailable when a
    dead engine cannot be started again; the requests in flight are then forgotten.
    """

    def pin(self, name: str) -> str:
        """The commit or digest that `name` stands for now."""

    def base_of(
        self, name: str, revision: str, given: str | None, give_up: Callable[[], bool]
    ) -> str | None:
        """Where the model's base is: the one `given`, or an adapter's own. It is not read yet."""

    def pin_base(self, base: str) -> str:
        """As `pin`, for what `base_of` gave."""

    def load(self, model: PinnedModel, give_up: Callable[[], bool]) -> Environment:
        """Make `model` the one served; a no-op if it is already. Nothing may be in flight when the
        model changes. Raises ModelUnavailable soon after `give_up` turns true."""

    def room(self, job: str | None = None, share: float = 1) -> int:
        """How many more requests it takes to keep the batch full, or to give `job` its share."""

    def submit(
        self, key: int, request: Request, seed: int, today: date, job: str = "", share: float = 1
    ) -> None:
        """Start a request. `seed` serves if it has none; `today` is what its template sees.
        Jobs get the model in proportion to their `share`."""

    def tells_dates_apart(self, request: Request, one: date, other: date) -> bool:
        """Whether the loaded model may answer otherwise on the two dates. Raises RequestFailed."""

    def notice(self, request: Request) -> str | None:
        """What the job's owner should hear about how the loaded model runs such a request."""

    def cancel(self, key: int) -> None:
        """Forget a request. Harmless if it has ended, or was cancelled before."""

    def poll(self, timeout: float) -> list[Answer]:
        """The answers that are ready, waiting up to `timeout` seconds for the first."""

    def progress(self) -> dict[int, Progress]:
        """The requests that the engine has, by key, as of a recent `poll`."""

    def close(self) -> None:
        """End the engine at once, and forget all requests."""
