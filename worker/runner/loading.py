"""Gets a shard's model ready, and decides what it means when that fails."""

import hashlib
import time
from dataclasses import asdict

import orjson

from batchmill.jobs import logs
from batchmill.jobs.errors import JobNotFound, StoreError
from batchmill.jobs.records import Problem
from batchmill.jobs.tally import Provenance
from batchmill.worker.engine.settings import Environment
from batchmill.worker.models.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.runner.holding import Holding
from batchmill.worker.runner.narrowing import KILLER_MODEL, dies_in_loading
from batchmill.worker.runner.shift import Shift
from batchmill.worker.serving import ModelServer, PinnedModel


class Loader:
    def __init__(self, shift: Shift, server: ModelServer) -> None:
        self.loaded: tuple[PinnedModel, Environment] | None = None
        self.load_seconds = 0.0  # of the latest load
        self._shift = shift
        self._server = server

    def prepare(self, holding: Holding, may_switch: bool) -> Provenance | None:
        """Whose answers the holding will get. None if it must wait, or has been handed back."""
        try:
            try:
                return self._prepare(holding, may_switch)
            except ModelError as error:
                self._condemn(holding, Problem(error.code, str(error), "model"))
        except (ModelUnavailable, StoreError) as error:
            is_our_choice = self._shift.stopping or not holding.is_open
            holding.hand_back(None if is_our_choice else str(error))
        except JobNotFound:
            holding.hand_back()
        return None

    def _prepare(self, holding: Holding, may_switch: bool) -> Provenance | None:
        model, lead, index = holding.model, holding.lead, holding.model_index
        if not lead.is_running(index):
            holding.hand_back()
            return None
        if dies_in_loading(holding.history):
            self._condemn(holding, KILLER_MODEL)
            return None
        if not self._shift.settings.allows_model(model.location):
            raise ModelNotFound(
                f"The model {model.name!r} is not among those that this queue's workers may load "
                "(BATCHMILL_MODELS)."
            )
        started_at = time.monotonic()
        revision = lead.revision(index) or lead.pin(index, self._server.pin(model.location))
        pinned = PinnedModel(model.location, revision, model.quantize, model.dtype)
        if self.loaded is None or self.loaded[0] != pinned:
            if not may_switch:
                return None
            self.loaded = None
            environment = self._server.load(
                pinned, lambda: self._shift.stopping or not holding.is_open
            )
            self.loaded = pinned, environment
            self.load_seconds = time.monotonic() - started_at
            holding.charge_loading(self.load_seconds)
            self._shift.count("model_loaded")
            facts = {"model": model.name, "revision": revision, "seconds": self.load_seconds}
            logs.info("model_loaded", "A model is ready.", **holding.ids, **facts)
        return _provenance(model.name, revision, self.loaded[1])

    def _condemn(self, holding: Holding, problem: Problem) -> None:
        """Fail all the model's lines, unless other workers are running it well."""
        survey = holding.lead.ledger.survey()
        others = survey.holders() - {self._shift.name}
        if others and not self._shift.alone and survey.tally.has_results_of(holding.model.name):
            raise ModelUnavailable(f"The worker {self._shift.name}: {problem.message}")
        halt(holding, problem)


def halt(holding: Holding, problem: Problem) -> None:
    message = problem.message.encode(errors="replace").decode()
    holding.lead.halt(holding.model_index, problem._replace(message=message))
    holding.hand_back()
    facts = {"model": holding.model.name, "code": problem.code}
    logs.info("model_halted", "A model will run no more lines.", **holding.ids, **facts)


def _provenance(name: str, revision: str, environment: Environment) -> Provenance:
    facts = {"model": name, "revision": revision, **asdict(environment)}
    digest = hashlib.sha256(orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)).hexdigest()
    return Provenance(system_fingerprint=f"fp_{digest[:12]}", **facts)
