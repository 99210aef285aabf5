"""Gets a shard's model ready, and decides what it means when that fails."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import orjson

from batchmill.jobs import logs
from batchmill.jobs.errors import JobNotFound, StoreError, UnknownFormat
from batchmill.jobs.records import Problem, encodable
from batchmill.jobs.state import model_identity
from batchmill.jobs.state.counts import Provenance
from batchmill.worker.engine.settings import Environment, FallbackRefused
from batchmill.worker.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.runner.narrowing import KILLER_MODEL, dies_in_loading
from batchmill.worker.serving.interface import ModelServer, PinnedModel


class Loader:
    def __init__(self, context: WorkerContext, server: ModelServer) -> None:
        self.loaded: tuple[PinnedModel, Environment] | None = None
        self.load_seconds = 0.0  # of the latest load
        self.warnings: list[str] = []  # the latest load's fallbacks, or why it refused one
        self._context = context
        self._server = server

    def prepare(self, leased: LeasedShard, may_switch: bool) -> Provenance | None:
        """Whose answers the holding will get. None if it must wait, or has been handed back."""
        try:
            try:
                return self._prepare(leased, may_switch)
            except ModelError as error:
                self._condemn(leased, Problem(error.code, str(error), "model"))
        except (ModelUnavailable, StoreError, UnknownFormat) as error:
            if self._context.stopping or not leased.is_open:  # we gave up ourselves
                leased.hand_back()
            else:
                put_off(leased, str(error))
        except JobNotFound:
            leased.hand_back()
        return None

    def _prepare(self, leased: LeasedShard, may_switch: bool) -> Provenance | None:
        model, handle, index = leased.model, leased.handle, leased.model_index
        if index not in handle.wanted_models():
            leased.hand_back(handle.excuse(index))
            return None
        if may_switch and dies_in_loading(leased.history) and not has_results(leased):
            halt(leased, KILLER_MODEL)
            return None
        if not self._context.settings.allows_model(model.location):
            raise self._refusal(leased)
        started_at = time.monotonic()
        if not (revision := handle.revision(index)):
            with _blaming_the_right_party(leased):
                found = self._server.pin(model.location)
            revision = handle.pin(index, found)
        pinned = PinnedModel(model.location, revision, model.quantize, model.dtype)
        if self.loaded is None or self.loaded[0] != pinned:
            if not may_switch:
                return None
            environment = self._load(leased, pinned)
            self.loaded = pinned, environment
            self.load_seconds = time.monotonic() - started_at
            leased.charge_loading(self.load_seconds)
            self._context.count("model_loaded")
            facts = {
                "model": model.name,
                "revision": revision,
                "dtype": environment.dtype,
                "quantization": environment.quantization,
                "seconds": round(self.load_seconds, 3),
                "device": environment.device,
                "backend": environment.backend,
                "fallbacks": environment.fallbacks,
            }
            logs.info("model_loaded", "A model is ready.", **leased.ids, **facts)
        if leased.history.waiting_reason:
            leased.save(waiting_reason=None)
        if self.warnings:  # a slow engine may take long over its first checkpoint
            leased.save(warnings={self._context.name: self.warnings})
        return _provenance(model.name, revision, self.loaded[1], self.warnings)

    def _load(self, leased: LeasedShard, pinned: PinnedModel) -> Environment:
        self.loaded = None
        try:
            with _blaming_the_right_party(leased):
                environment = self._server.load(
                    pinned, lambda: self._context.stopping or not leased.is_open
                )
        except FallbackRefused as refusal:
            self._warn(leased, "fallback_refused", [str(refusal)])
            raise
        self._warn(leased, "fallback", environment.warnings)
        return environment

    def _warn(self, leased: LeasedShard, event: str, warnings: list[str]) -> None:
        self.warnings = [encodable(warning) for warning in warnings]
        if not self._context.alone:  # `run` prints them itself
            for warning in self.warnings:
                logs.warning(event, warning, **leased.ids, model=_label(leased))

    def _refusal(self, leased: LeasedShard) -> Exception:
        """No living worker may load the model. One that may could be starting, or come back."""
        message = (
            f"The model {leased.model.name!r} is not among those that this queue's workers may "
            "load (BATCHMILL_MODELS)."
        )
        is_first = leased.model_index not in leased.handle.refused
        leased.handle.refused.add(leased.model_index)
        if not self._context.alone and (is_first or has_results(leased)):
            return ModelUnavailable(message)
        return ModelNotFound(message)

    def _condemn(self, leased: LeasedShard, problem: Problem) -> None:
        """Fail all the model's lines, unless other workers are running it well."""
        others = leased.handle.progress_reader.snapshot().holders() - {self._context.name}
        if others and not self._context.alone and has_results(leased):
            raise ModelUnavailable(f"The worker {self._context.name}: {problem.message}")
        halt(leased, problem)


def has_results(leased: LeasedShard) -> bool:
    """Whether its model has answered any line of the job, on any worker."""
    handle = leased.handle
    tally = handle.progress_reader.snapshot().counts
    handle.refresh_state(0)  # for the revision that another worker has pinned since
    return model_identity.has_results(leased.job, handle.state, tally, leased.model_index)


def put_off(leased: LeasedShard, reason: str) -> None:
    reason = encodable(reason)
    leased.handle.rest(leased.model_index, reason)
    leased.hand_back(reason)


def halt(leased: LeasedShard, problem: Problem) -> None:
    leased.handle.halt(leased.model_index, problem._replace(message=encodable(problem.message)))
    leased.hand_back()
    facts = {"model": _label(leased), "code": problem.code}
    logs.info("model_halted", "A model will run no more lines.", **leased.ids, **facts)


@contextmanager
def _blaming_the_right_party(leased: LeasedShard) -> Iterator[None]:
    """Whatever a model's files provoke must cost that model at most, and never the worker."""
    try:
        yield
    except (ModelError, ModelUnavailable):
        raise
    except (OSError, MemoryError) as error:
        cause = str(error) or "memory is short"
        raise ModelUnavailable(f"Cannot load {_label(leased)}: {cause}.") from error
    except Exception as error:
        logs.fault("model_fault", "A model could not be loaded.", **leased.ids)
        cause = f"{type(error).__name__}: {error}"[:500]
        raise ModelError(f"The worker could not load this model ({cause}).") from error


def _label(leased: LeasedShard) -> str:
    return model_identity.label(leased.job.models, leased.model_index)


def _provenance(
    name: str, revision: str, environment: Environment, warnings: list[str]
) -> Provenance:
    facts = {"model": name, "revision": revision, **asdict(environment)}
    del facts["warnings"]
    digest = hashlib.sha256(orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)).hexdigest()
    return Provenance(system_fingerprint=f"fp_{digest[:12]}", warnings=warnings, **facts)
