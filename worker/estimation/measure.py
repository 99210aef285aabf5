"""One model's measurement, from loading it to the seconds that all its lines would take."""

import math
import random
from time import perf_counter

import numpy as np

from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.estimation.estimate import Measurement
from batchmill.jobs.records import Line
from batchmill.jobs.reuse.candidates import Origin
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.pins import Pin
from batchmill.jobs.store import Store
from batchmill.kernels import host
from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker import sources
from batchmill.worker.engine.encoder_engine import EncoderEngine
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_encoder, start_engine
from batchmill.worker.errors import ModelNotFound
from batchmill.worker.estimation import timing
from batchmill.worker.estimation.answers import Answers, can_stop
from batchmill.worker.estimation.lines import (
    LinePreparer,
    PreparedLine,
    answers_of,
    new_tokens,
    time_writing,
)
from batchmill.worker.estimation.sample import Sample, Scale, lines_to_run, take_sample
from batchmill.worker.frontend import Frontend
from batchmill.worker.models.config import read_config
from batchmill.worker.models.encoders import Encoder
from batchmill.worker.models.quantization import refuse_quantizing_twice
from batchmill.worker.runner.model_switcher import provenance_of
from batchmill.worker.serving.devices import refuse_early

_BATCHES = 8  # full ones in a sample, so that its start and its end count for little
_LEAST_LINES = 256
_MOST_OUTPUT_TOKENS = 2_000_000
_FEWEST_ANSWERS = 16
_ANSWERED_PROMPT_TOKENS = 64_000
_RECORD_COPIES = 4  # each record goes into a checkpoint, a sorted run, the job's file and --out


class Measurer:
    """Loads the model. Raises ModelError or ModelUnavailable."""

    def __init__(self, store: Store, job: Job, model: int, machine: MachineOptions) -> None:
        self._store, self._job, self._model, self._machine = store, job, model, machine
        named = job.models[model]
        refuse_early(machine)
        _check_allowed(named.location)
        revision = named.revision or sources.pin_with_base(named.location, named.base)
        if base := Pin.parse(revision).base:
            _check_allowed(base)
        folder = sources.fetch(named.location, revision)
        started_at = perf_counter()  # a download happens only once
        self._config = read_config(folder)
        if named.quantize:
            refuse_quantizing_twice(self._config.quantization, named.quantize)
        self._frontend = Frontend(folder, self._config)
        self._caches: list[KvCache] = []
        load = Load(folder, machine, named.quantize, named.dtype, named.kv_dtype)
        self._engine: Engine | EncoderEngine
        self._engine, self._environment = (
            start_encoder(load)
            if isinstance(self._config.network, Encoder)
            else start_engine(**load._asdict(), on_cache=self._caches.append)
        )
        self._load_seconds = perf_counter() - started_at
        self._provenance = provenance_of(named, revision, self._environment, [])
        self._preparer = LinePreparer(self._frontend, job)

    def measure(self, found: Measurement) -> None:
        """Fill in `found`, which has the model's name and its number of lines."""
        found.device, found.load_seconds = self._environment.device, self._load_seconds
        found.warnings = list(self._environment.warnings)
        sample = self._take_sample()
        found.copied_lines = found.lines - sample.total_lines
        if not sample.stretches:
            return
        answers = self._answer_some(sample)
        stretches = self._fit(sample, answers)
        lines = [line for stretch in stretches for line in stretch]
        found.sampled_lines = len(sample.lines)
        by_lines, by_bytes, _ = scale = sample.scale()
        requests = [request for line in lines for request in line.prepared.engine_requests]
        engine = self._time_engine(lines, requests, answers, scale)

        completed, failed = answers_of(lines, engine.outcomes)
        found.failed_lines = round((found.sampled_lines - len(lines) + failed) * by_lines)
        prompts = [prompt for line in lines for prompt in line.prepared.prompts]
        found.prompt_tokens = round(by_bytes * sum(len(prompt.tokens) for prompt in prompts))
        outputs = [len(part.tokens) for _, parts in completed for part in parts]
        found.completion_tokens = round(by_lines * sum(outputs))

        written = time_writing(self._frontend, self._store, completed)
        runner_seconds = sample.total_lines * self._preparer.seconds_per_line
        runner_seconds += len(lines) * by_lines * written.render_seconds
        found.fixed_seconds = engine.fixed_seconds
        found.work_seconds = self._side_by_side(engine.work_seconds, runner_seconds)
        found.assembly_seconds = found.lines * written.store_seconds * _RECORD_COPIES

        lengths, shorter, longer = answers.spread() if answers else (0, 0, 0)
        prompting = (1 - engine.decoding) * math.sqrt(1 - 1 / by_lines)
        errors = engine.error, engine.decoding * lengths, prompting * _unevenness(sample, stretches)
        found.error = 2 * math.hypot(*errors)
        found.shorter, found.longer = engine.decoding * shorter, engine.decoding * longer
        if answers and answers.unfinished:
            found.warnings.append(
                f"{answers.unfinished} of {answers.count} sampled answers were far longer than the "
                "rest, and were not waited for. A lower max_tokens would narrow the range."
            )

    def _take_sample(self) -> Sample:
        engine = self._engine
        batch = engine.scheduler.max_sequences if isinstance(engine, Engine) else _LEAST_LINES
        lines = lines_to_run(self._store, self._job, self._model, self._is_reusable)
        return take_sample(lines, max(_BATCHES * batch, _LEAST_LINES))

    def _is_reusable(self, line: Line, origin: Origin) -> bool:
        dates = origin.date, self._job.date
        if not origin.fits(self._provenance):
            return False
        return dates[0] == dates[1] or not self._frontend.tells_dates_apart(
            parse_request(line.url, line.body), *dates
        )

    def _answer_some(self, sample: Sample) -> Answers | None:
        """Run random lines to their end. If lines write nothing, fewer of them will do."""
        lines = sample.lines
        random.Random(0).shuffle(lines)
        wanted = _answers_wanted(sample.total_lines)
        requests: list[EngineRequest] = []
        seen = tokens = 0
        writes = False
        for line in lines:
            is_costly = tokens > _ANSWERED_PROMPT_TOKENS and len(requests) >= _FEWEST_ANSWERS
            if len(requests) >= wanted or is_costly or (seen >= _LEAST_LINES and not writes):
                break
            seen += 1
            if prepared := self._preparer.prepare(line):
                writes |= any(request.max_tokens > 1 for request in prepared.engine_requests)
                # Many choices of one prompt say less than as many prompts.
                stopping = list(filter(can_stop, prepared.engine_requests))[:1]
                requests += stopping
                tokens += sum(len(request.prompt) for request in stopping)
        enough = max(sample.total_lines / 4, 1.5 * _LEAST_LINES)
        while not writes and len(sample.lines) > enough and sample.thin():
            pass
        if not writes or not isinstance(self._engine, Engine):
            return None
        return Answers(self._engine, requests, sample.total_lines / seen)

    def _fit(self, sample: Sample, answers: Answers | None) -> list[list[PreparedLine]]:
        """The sample's stretches, thinned until their answers are quick to simulate."""
        while True:
            stretches = list(map(self._preparer.prepare_stretch, sample.stretches))
            if answers is None:
                return stretches
            lines = (line for stretch in stretches for line in stretch)
            tokens = sum(
                answers.likely_length(request)
                for line in lines
                for request in line.prepared.engine_requests
            )
            room = 2 * _BATCHES * self._caches[0].sizes.blocks * BLOCK_TOKENS
            if tokens <= min(room, _MOST_OUTPUT_TOKENS) or not sample.thin():
                return stretches

    def _time_engine(
        self,
        lines: list[PreparedLine],
        requests: list[EngineRequest],
        answers: Answers | None,
        scale: Scale,
    ) -> timing.Timing:
        engine, config = self._engine, self._config
        if not requests:
            return timing.Timing(0, 0, 0, 0, {})
        pools = any(request.pooled for request in requests)
        if pools or not isinstance(engine, Engine) or not engine.generates:
            return timing.time_pooled(engine, requests, scale.bytes)
        answers = answers or Answers(engine, [], scale.lines)
        scripts = [answers.script(request) for request in requests]
        inherited = [length for line in lines for length in line.inherited]
        lengths = np.array([len(it.tokens) for line in lines for it in line.prepared.prompts])
        pace = timing.warm_up(engine, config.context_length)
        return timing.time_simulated(
            engine, self._caches[0], config.vocab_size, scripts, inherited, lengths, scale, pace
        )

    def _side_by_side(self, engine_seconds: float, runner_seconds: float) -> float:
        """The runner is a process of its own, which slows an engine that has every core."""
        cores = host.usable_cores()
        has_spare = self._environment.device != "cpu" or (self._machine.threads or cores) < cores
        together = engine_seconds + (0 if has_spare else runner_seconds / cores)
        return max(together, runner_seconds)


def _check_allowed(name: str) -> None:
    if not Settings.load().allows_model(name):
        raise ModelNotFound(f"The model {name!r} is not among those of BATCHMILL_MODELS.")


def _answers_wanted(lines: int) -> float:
    """A small batch takes little longer than its longest answer, so a small job gets more."""
    return max(_FEWEST_ANSWERS, min(lines / 6, 64), min(lines / 16, 256))


def _unevenness(sample: Sample, stretches: list[list[PreparedLine]]) -> float:
    """The standard error of the tokens for each new byte, as a share of them."""
    tokens = np.array([new_tokens(stretch) for stretch in stretches])
    new = np.array([stretch.new_bytes() for stretch in sample.stretches])
    if len(tokens) < 2 or not tokens.any():
        return 0
    residuals = tokens - new * tokens.sum() / max(new.sum(), 1)
    return float(residuals.std(ddof=1) / tokens.mean() / math.sqrt(len(tokens)))
