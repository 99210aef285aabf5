"""Pins and loads a shard's model. When that fails, it does what the policy decides."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import orjson

from batchmill.jobs import logs
from batchmill.jobs.errors import JobNotFound, StoreError, UnknownFormat
from batchmill.jobs.records import Problem, encodable
from batchmill.jobs.settings import offers
from batchmill.jobs.state.counts import Provenance
from batchmill.jobs.state.job import JobModel
from batchmill.jobs.state.pins import Pin
from batchmill.worker.engine.settings import Environment, FallbackRefused
from batchmill.worker.errors import ModelError, ModelNotFound, ModelUnavailable
from batchmill.worker.runner import policy
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.serving.interface import ModelServer, PinnedModel


class _Forbidden(Exception):
    """The model of this name is outside the worker's BATCHMILL_MODELS."""


class ModelSwitcher:
    def __init__(self, context: WorkerContext, server: ModelServer) -> None:
        self.loaded: tuple[PinnedModel, Environment] | None = None
        self.load_seconds = 0.0  # of the latest load
        self.warnings: list[str] = []  # the latest load's fallbacks, or why it refused one
        self._context = context
        self._server = server

    def prepare(self, leased: LeasedShard, may_switch: bool) -> Provenance | None:
        """Return the provenance that the shard's answers will have, once its model is loaded.

        None means that the shard has been handed back, or waits until the model may be switched.
        """
        if leased.model_index not in leased.handle.wanted_models():
            leased.hand_back(leased.handle.back_off_reason(leased.model_index))
            return None
        try:
            match outcome := self._try(leased, may_switch):
                case policy.Wait(reason):
                    self._back_off(leased, reason)
                case Problem():
                    leased.halt_model(outcome)
                case _:
                    return outcome
        except (ModelUnavailable, StoreError, UnknownFormat) as error:
            self._back_off(leased, str(error))
        except JobNotFound:
            leased.hand_back()
        return None

    def forget_model(self) -> None:
        self.loaded = None

    def _try(
        self, leased: LeasedShard, may_switch: bool
    ) -> Provenance | policy.Wait | Problem | None:
        context, handle, has_results = self._context, leased.handle, leased.model_has_results
        if may_switch and policy.is_poison_model(leased.claimed, has_results):
            return policy.POISON_MODEL
        try:
            if not context.settings.allows_model(leased.model.location):
                raise _Forbidden(leased.model.name)
            return self._pin_and_load(leased, may_switch)
        except _Forbidden as forbidden:
            is_first, can_wait = handle.note_refusal(leased.model_index), context.mode.can_wait
            return policy.judge_forbidden_model(str(forbidden), can_wait, is_first, has_results)
        except ModelError as error:
            holders = handle.progress_reader.snapshot().holders()
            return policy.judge_load_error(error, context.name, holders, has_results)

    def _pin_and_load(self, leased: LeasedShard, may_switch: bool) -> Provenance | None:
        model, started_at = leased.model, time.monotonic()
        revision = self._pin(leased)
        pinned = PinnedModel(model.location, revision, model.quantize, model.dtype, model.kv_dtype)
        if self.loaded is None or self.loaded[0] != pinned:
            if not may_switch:
                return None
            self.loaded = None
            self.loaded = pinned, self._load(leased, pinned, started_at)
        leased.mark_ready()
        warnings = self.warnings
        if warnings or leased.claimed.waiting_reason:  # the first checkpoint may be far off
            leased.checkpoint(lambda lease: lease.report_loaded(warnings))
        return provenance_of(model, revision, self.loaded[1], warnings)

    def _pin(self, leased: LeasedShard) -> str:
        """The revision of the model and of its base. A base passes the guards before it is read."""
        model, handle, index = leased.model, leased.handle, leased.model_index
        known = handle.revision(index)
        # A revision that came with the job may be an adapter's alone.
        if not known or not (index in handle.state.pins or Pin.parse(known).base):
            with _as_model_errors(leased):
                own = known or self._server.pin(model.location)
                base = self._base_of(leased, own)
            found = Pin(own)
            if base:
                self._check_base(model, base)
                with _as_model_errors(leased):
                    found = Pin(own, base, self._server.pin_base(base))
            known = handle.pin(index, str(found))
        if base := Pin.parse(known).base:
            self._check_base(model, base)
        return known

    def _base_of(self, leased: LeasedShard, revision: str) -> str | None:
        model = leased.model
        return self._server.base_of(
            model.location, revision, model.base, lambda: self._should_give_up(leased)
        )

    def _check_base(self, model: JobModel, base: str) -> None:
        if model.offered is not None and not offers(model.offered, base):
            raise ModelNotFound(f"This server does not offer {base!r}, the base of {model.name!r}.")
        if not self._context.settings.allows_model(base):
            raise _Forbidden(base)

    def _load(self, leased: LeasedShard, pinned: PinnedModel, started_at: float) -> Environment:
        try:
            with _as_model_errors(leased):
                environment = self._server.load(pinned, lambda: self._should_give_up(leased))
        except FallbackRefused as refusal:
            self._warn(leased, "fallback_refused", [str(refusal)])
            raise
        self._warn(leased, "fallback", environment.warnings)
        self.load_seconds = time.monotonic() - started_at
        leased.add_load_time(self.load_seconds)
        self._context.count("model_loaded")
        logs.info(
            "model_loaded",
            "A model is ready.",
            **leased.ids,
            model=leased.model.name,
            revision=pinned.revision,
            dtype=environment.dtype,
            quantization=environment.quantization,
            kv_dtype=environment.kv_dtype,
            seconds=round(self.load_seconds, 3),
            device=environment.device,
            backend=environment.backend,
            fallbacks=environment.fallbacks,
        )
        return environment

    def _back_off(self, leased: LeasedShard, reason: str) -> None:
        if self._should_give_up(leased):  # then the failure is only that the load was abandoned
            leased.hand_back()
        else:
            leased.back_off(reason)

    def _should_give_up(self, leased: LeasedShard) -> bool:
        return self._context.stopping or not leased.is_open

    def _warn(self, leased: LeasedShard, event: str, warnings: list[str]) -> None:
        self.warnings = [encodable(warning) for warning in warnings]
        if self._context.mode.logs_fallbacks:
            for warning in self.warnings:
                logs.warning(event, warning, **leased.ids, model=leased.model_label)


@contextmanager
def _as_model_errors(leased: LeasedShard) -> Iterator[None]:
    """Whatever a model's files provoke must cost that model at most, and never the worker."""
    try:
        yield
    except (ModelError, ModelUnavailable):
        raise
    except (OSError, MemoryError) as error:
        cause = str(error) or "memory is short"
        raise ModelUnavailable(f"Cannot load {leased.model_label}: {cause}.") from error
    except Exception as error:
        logs.fault("model_fault", "A model could not be loaded.", **leased.ids)
        cause = f"{type(error).__name__}: {error}"[:500]
        raise ModelError(f"The worker could not load this model ({cause}).") from error


def provenance_of(
    model: JobModel, revision: str, environment: Environment, warnings: list[str]
) -> Provenance:
    facts = {"model": model.name, "revision": revision, **asdict(environment)}
    del facts["warnings"]
    if environment.kv_dtype is None:
        del facts["kv_dtype"]
    digest = hashlib.sha256(orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)).hexdigest()
    if (pin := Pin.parse(revision)).base:  # the digest has these already, within the revision
        facts |= {"base": pin.base, "base_revision": pin.base_revision}
    if model.quantize == "fp8":
        facts["quantized_at_load"] = True
    return Provenance(system_fingerprint=f"fp_{digest[:12]}", warnings=warnings, **facts)
