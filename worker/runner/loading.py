"""Gets a shard's model ready, and decides what it means when that fails."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import orjson

from batchmill.jobs import identity, logs
from batchmill.jobs.errors import JobNotFound, StoreError, UnknownFormat
from batchmill.jobs.records import Problem, encodable
from batchmill.jobs.tally import Provenance
from batchmill.worker.engine.settings import Environment, FallbackRefused
from batchmill.worker.models.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.runner.holding import Holding
from batchmill.worker.runner.narrowing import KILLER_MODEL, dies_in_loading
from batchmill.worker.runner.shift import Shift
from batchmill.worker.serving import ModelServer, PinnedModel


class Loader:
    def __init__(self, shift: Shift, server: ModelServer) -> None:
        self.loaded: tuple[PinnedModel, Environment] | None = None
        self.load_seconds = 0.0  # of the latest load
        self.warnings: list[str] = []  # the latest load's fallbacks, or why it refused one
        self._shift = shift
        self._server = server

    def prepare(self, holding: Holding, may_switch: bool) -> Provenance | None:
        """Whose answers the holding will get. None if it must wait, or has been handed back."""
        try:
            try:
                return self._prepare(holding, may_switch)
            except ModelError as error:
                self._condemn(holding, Problem(error.code, str(error), "model"))
        except (ModelUnavailable, StoreError, UnknownFormat) as error:
            if self._shift.stopping or not holding.is_open:  # we gave up ourselves
                holding.hand_back()
            else:
                put_off(holding, str(error))
        except JobNotFound:
            holding.hand_back()
        return None

    def _prepare(self, holding: Holding, may_switch: bool) -> Provenance | None:
        model, lead, index = holding.model, holding.lead, holding.model_index
        if index not in lead.wanted_models():
            holding.hand_back(lead.excuse(index))
            return None
        if may_switch and dies_in_loading(holding.history) and not has_results(holding):
            halt(holding, KILLER_MODEL)
            return None
        if not self._shift.settings.allows_model(model.location):
            raise self._refusal(holding)
        started_at = time.monotonic()
        if not (revision := lead.revision(index)):
            with _blaming_the_right_party(holding):
                found = self._server.pin(model.location)
            revision = lead.pin(index, found)
        pinned = PinnedModel(model.location, revision, model.quantize, model.dtype)
        if self.loaded is None or self.loaded[0] != pinned:
            if not may_switch:
                return None
            environment = self._load(holding, pinned)
            self.loaded = pinned, environment
            self.load_seconds = time.monotonic() - started_at
            holding.charge_loading(self.load_seconds)
            self._shift.count("model_loaded")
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
            logs.info("model_loaded", "A model is ready.", **holding.ids, **facts)
        if holding.history.waiting_reason:
            holding.save(waiting_reason=None)
        if self.warnings:  # a slow engine may take long over its first checkpoint
            holding.save(warnings={self._shift.name: self.warnings})
        return _provenance(model.name, revision, self.loaded[1], self.warnings)

    def _load(self, holding: Holding, pinned: PinnedModel) -> Environment:
        self.loaded = None
        try:
            with _blaming_the_right_party(holding):
                environment = self._server.load(
                    pinned, lambda: self._shift.stopping or not holding.is_open
                )
        except FallbackRefused as refusal:
            self._warn(holding, "fallback_refused", [str(refusal)])
            raise
        self._warn(holding, "fallback", environment.warnings)
        return environment

    def _warn(self, holding: Holding, event: str, warnings: list[str]) -> None:
        self.warnings = [encodable(warning) for warning in warnings]
        if not self._shift.alone:  # `run` prints them itself
            for warning in self.warnings:
                logs.warning(event, warning, **holding.ids, model=_label(holding))

    def _refusal(self, holding: Holding) -> Exception:
        """No living worker may load the model. One that may could be starting, or come back."""
        message = (
            f"The model {holding.model.name!r} is not among those that this queue's workers may "
            "load (BATCHMILL_MODELS)."
        )
        is_first = holding.model_index not in holding.lead.refused
        holding.lead.refused.add(holding.model_index)
        if not self._shift.alone and (is_first or has_results(holding)):
            return ModelUnavailable(message)
        return ModelNotFound(message)

    def _condemn(self, holding: Holding, problem: Problem) -> None:
        """Fail all the model's lines, unless other workers are running it well."""
        others = holding.lead.ledger.survey().holders() - {self._shift.name}
        if others and not self._shift.alone and has_results(holding):
            raise ModelUnavailable(f"The worker {self._shift.name}: {problem.message}")
        halt(holding, problem)


def has_results(holding: Holding) -> bool:
    """Whether its model has answered any line of the job, on any worker."""
    lead = holding.lead
    tally = lead.ledger.survey().tally
    lead.refresh_state(0)  # for the revision that another worker has pinned since
    return identity.has_results(holding.job, lead.state, tally, holding.model_index)


def put_off(holding: Holding, reason: str) -> None:
    reason = encodable(reason)
    holding.lead.rest(holding.model_index, reason)
    holding.hand_back(reason)


def halt(holding: Holding, problem: Problem) -> None:
    holding.lead.halt(holding.model_index, problem._replace(message=encodable(problem.message)))
    holding.hand_back()
    facts = {"model": _label(holding), "code": problem.code}
    logs.info("model_halted", "A model will run no more lines.", **holding.ids, **facts)


@contextmanager
def _blaming_the_right_party(holding: Holding) -> Iterator[None]:
    """Whatever a model's files provoke must cost that model at most, and never the worker."""
    try:
        yield
    except (ModelError, ModelUnavailable):
        raise
    except (OSError, MemoryError) as error:
        cause = str(error) or "memory is short"
        raise ModelUnavailable(f"Cannot load {_label(holding)}: {cause}.") from error
    except Exception as error:
        logs.fault("model_fault", "A model could not be loaded.", **holding.ids)
        cause = f"{type(error).__name__}: {error}"[:500]
        raise ModelError(f"The worker could not load this model ({cause}).") from error


def _label(holding: Holding) -> str:
    return identity.label(holding.job.models, holding.model_index)


def _provenance(
    name: str, revision: str, environment: Environment, warnings: list[str]
) -> Provenance:
    facts = {"model": name, "revision": revision, **asdict(environment)}
    del facts["warnings"]
    digest = hashlib.sha256(orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)).hexdigest()
    return Provenance(system_fingerprint=f"fp_{digest[:12]}", warnings=warnings, **facts)
