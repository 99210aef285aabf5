"""The lines that are in the model server. Each ends as a record, or is made pending again."""

import time
from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

import orjson

from batchmill.jobs import logs
from batchmill.jobs.endpoints import ENDPOINTS, parse_request
from batchmill.jobs.endpoints.generation import GenerationRequest
from batchmill.jobs.records import Line, Problem, answer_id
from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.jobs.state.counts import Provenance
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.runner import copying, policy
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.runner.pace_meter import SAMPLE_SECONDS, PaceMeter
from batchmill.worker.serving.interface import ModelServer, Progress


class _RunningLine(NamedTuple):
    leased: LeasedShard
    line: Line
    provenance: Provenance
    wants_json: bool
    has_labels: bool
    shared: copying.SharedKey | None  # if identical lines may wait for its answer


class RunningLines:
    def __init__(self, server: ModelServer) -> None:
        self._server = server
        self._keys = count()
        self._lines: dict[int, _RunningLine] = {}
        self._duplicates = copying.Duplicates()
        self._meters: set[PaceMeter] = set()  # of the jobs with an answer since the last sample
        self._sampled_at = 0.0

    def __len__(self) -> int:
        return len(self._lines)

    def shards(self) -> set[LeasedShard]:
        return {running.leased for running in self._lines.values()}

    def submit(
        self, leased: LeasedShard, line: Line, provenance: Provenance, may_share: bool
    ) -> None:
        """With `may_share`, the line may take an identical request's answer instead of running."""
        try:
            request = parse_request(line.url, line.body)
        except InvalidRequest as error:
            leased.fail(line, error.problem)
            return
        shared = self._duplicates.key_of(leased, line, request) if may_share else None
        if shared and self._duplicates.follow(shared, leased, line, request.wants_json):
            return
        key, job = next(self._keys), leased.job
        # A suite states its own settings, so that every model is scored alike.
        if (notice := self._server.notice(request)) and not job.is_evaluation:
            provenance = provenance.model_copy(update={"warnings": [*provenance.warnings, notice]})
        has_labels = isinstance(request, GenerationRequest) and bool(request.labels)
        running = _RunningLine(leased, line, provenance, request.wants_json, has_labels, shared)
        self._lines[key] = running
        try:
            seed = line.seed(job.options.seed)
            self._server.submit(key, request, seed, job.date, job.token, leased.handle.weight)
        except Exception as error:  # a bug that one request provokes must cost only that request
            logs.fault("request_fault", "A request could not be started.", **leased.ids)
            self._server.cancel(key)
            message = f"The worker could not start this request ({type(error).__name__})."
            self._fail(self._lines.pop(key), Problem("engine_crashed", message))

    def collect(self, timeout: float) -> None:
        """Record the answers that are ready. After ModelUnavailable, no line is running."""
        try:
            answers = self._server.poll(timeout)
        except ModelUnavailable:
            for shared in filter(None, (running.shared for running in self._lines.values())):
                self._duplicates.release(shared)
            self._lines.clear()
            raise
        for key, outcome in answers:
            if running := self._lines.pop(key, None):
                if isinstance(outcome, RequestFailed):
                    self._fail(running, Problem(outcome.code, outcome.message, outcome.param))
                else:
                    self._succeed(running, outcome)
        if time.monotonic() - self._sampled_at >= SAMPLE_SECONDS:
            self._sample_pace()

    def requeue(self, shards: Collection[LeasedShard]) -> None:
        """Cancel these shards' requests in the engine, and make their lines pending again."""
        for key, running in reversed(list(self._lines.items())):
            if running.leased in shards:
                self._server.cancel(key)
                del self._lines[key]
                if running.shared:
                    self._duplicates.release(running.shared)
                running.leased.pending.appendleft(running.line)

    def _sample_pace(self) -> None:
        jobs: defaultdict[PaceMeter, defaultdict[int, dict[int, Progress]]]
        jobs = defaultdict(lambda: defaultdict(dict))
        for key, progress in self._server.progress().items():
            if running := self._lines.get(key):
                leased = running.leased
                jobs[leased.handle.meter][leased.shard][running.line.number] = progress
        for meter in self._meters.union(jobs):
            meter.sample(jobs[meter])
        self._meters, self._sampled_at = set(), time.monotonic()

    def _succeed(self, running: _RunningLine, answer: dict[str, Any]) -> None:
        leased, line, provenance, wants_json, has_labels, shared = running
        endpoint = ENDPOINTS[line.url]
        body = {
            "id": answer_id(endpoint.id_prefix, leased.job.token, line),
            endpoint.created_field: int(time.time()),
            "model": provenance.model,
            "system_fingerprint": provenance.system_fingerprint,
            **answer,
        }
        usage, meter = endpoint.count(body), leased.handle.meter
        # A label's tokens count as the answer's, but the engine did not generate them.
        meter.note_answer(line.number, usage._replace(completion_tokens=0) if has_labels else usage)
        self._meters.add(meter)
        leased.breaker.record_success()
        try:
            text = leased.succeed(line, body, usage, provenance, wants_json)
        except orjson.JSONEncodeError:
            logs.fault("request_fault", "An answer could not be recorded.", **leased.ids)
            self._fail(running, Problem("engine_crashed", "The answer cannot be written as JSON."))
        else:
            if shared:
                self._duplicates.share(shared, text, provenance, wants_json)

    def _fail(self, running: _RunningLine, problem: Problem) -> None:
        leased, breaker = running.leased, running.leased.breaker
        was_half_open = policy.is_half_open(breaker.faults)
        breaker.record_failure(problem)
        leased.fail(running.line, problem)
        if running.shared:
            self._duplicates.fail(running.shared)
        if policy.is_half_open(breaker.faults) and not was_half_open:
            self.requeue({other for other in self.shards() if other.breaker is breaker})
