"""Health for probes, and metrics for Prometheus."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import anyio
import prometheus_client as prometheus
from fastapi import APIRouter, FastAPI
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchmill.jobs.client import Client
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.server.progress import unfinished
from batchmill.jobs.webhooks import outbox

_PROBE_SECONDS = 5
_METHODS = ("GET", "HEAD", "POST", "DELETE")


def install(app: FastAPI, client: Client) -> None:
    """Add the routes for probes and Prometheus, and the middleware that counts requests."""
    registry = CollectorRegistry()
    registry.register(_StoreCollector(client))
    prometheus.ProcessCollector(registry=registry)
    routes = APIRouter(include_in_schema=False)
    probing = anyio.CapacityLimiter(4)  # apart from the routes' threads, which an outage ties up

    @routes.api_route("/healthz", methods=["GET", "HEAD"])
    async def alive() -> Response:
        return JSONResponse({"status": "ok"})

    @routes.api_route("/health", methods=["GET", "HEAD"])
    async def ready() -> Response:
        states = {}
        for name, probe in _probes(client).items():
            states[name] = "unavailable"
            with anyio.move_on_after(_PROBE_SECONDS), suppress(BatchmillError):
                await anyio.to_thread.run_sync(probe, abandon_on_cancel=True, limiter=probing)
                states[name] = "ok"
        status = "unavailable" if "unavailable" in states.values() else "ok"
        return JSONResponse({"status": status, **states}, 200 if status == "ok" else 503)

    @routes.get("/metrics")
    def metrics() -> Response:
        text = prometheus.generate_latest(registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    app.include_router(routes)
    app.add_middleware(_Meter, registry)


def _probes(client: Client) -> dict[str, Callable[[], object]]:
    probes: dict[str, Callable[[], object]] = {"store": lambda: client.store.get("store.json")}
    if client.queues:
        probes["redis"] = client.queues.check
    return probes


class _Meter:
    """Counts requests by the pattern of their route, so that callers cannot invent labels."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        labels = ["method", "route"]
        self._requests = prometheus.Counter(
            "batchmill_http_requests", "Requests answered.", [*labels, "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "batchmill_http_request_seconds",
            "Time until the reply's first byte.",
            labels,
            buckets=(0.01, 0.05, 0.25, 1, 5, 30, 300),
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.monotonic()

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route = getattr(scope.get("route"), "path", "other")
                self._requests.labels(method, route, message["status"]).inc()
                self._seconds.labels(method, route).observe(time.monotonic() - started_at)
            await send(message)

        await self._app(scope, receive, count_and_send)


class _StoreCollector(Collector):
    """The state of the whole service, which every server reports alike."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("batchmill_up", "Whether a service answers.", labels=["service"])
        for name, probe in _probes(self._client).items():
            try:
                probe()
                if name == "store":
                    yield from self._queues()
                    yield from self._troubles()
                up.add_metric([name], 1)
            except BatchmillError:
                up.add_metric([name], 0)
        yield up

    def _troubles(self) -> Iterator[Metric]:
        events = outbox.read(self._client.store)
        failing = max(time.time() - events.failing_since, 0.001) if events.failing_since else 0
        damaged = sum(not finding.is_newer for finding in find_damage(self._client.store))
        for name, meaning, value in (
            ("webhook_events_waiting", "Events that are yet to arrive.", events.waiting),
            ("webhook_failing_seconds", "The age of the oldest event whose call failed.", failing),
            ("damaged_objects", "Objects that need a person.", damaged + len(events.damaged)),
        ):
            yield GaugeMetricFamily(f"batchmill_{name}", meaning, value)

    def _queues(self) -> Iterator[Metric]:
        jobs, lines = Counter[str](), Counter[str]()
        for progress in unfinished(self._client):
            jobs[progress.manifest.queue] += 1
            lines[progress.manifest.queue] += progress.lines_left
        workers = Counter(worker.queue for worker in self._client.workers())
        for name, meaning, counts in (
            ("active_jobs", "Jobs that have not ended.", jobs),
            ("lines_left", "Their lines that have no record yet.", lines),
            ("workers", "Living workers.", workers),
        ):
            family = GaugeMetricFamily(f"batchmill_{name}", meaning, labels=["queue"])
            for queue in sorted({"default", *jobs, *workers}):
                family.add_metric([queue], counts[queue])
            yield family
