"""A worker's Prometheus metrics, read from the runner's own counts when they are scraped."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.webhooks import webhook
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.runner import Runner

_EVENTS = {
    "shard_claimed": ("shards_claimed", "Leases taken."),
    "shard_done": ("shards_done", "Shards finished."),
    "shard_handed_back": ("shards_handed_back", "Shards given up unfinished."),
    "lease_lost": ("leases_lost", "Leases that another worker took over."),
    "checkpoint": ("checkpoints", "Checkpoints written."),
    "model_loaded": ("model_loads", "Models loaded."),
    "store_error": ("store_errors", "Store calls that failed after their retries."),
}


def serve_metrics(address: tuple[str, int], context: WorkerContext, runner: Runner) -> None:
    host, port = address
    registry = CollectorRegistry()
    registry.register(_Collector(context, runner))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise BatchmillError(f"Cannot serve metrics on {host}:{port}: {error.strerror}.") from None


class _Collector(Collector):
    def __init__(self, context: WorkerContext, runner: Runner) -> None:
        self._context = context
        self._runner = runner

    def collect(self) -> Iterator[Metric]:
        counts, events = self._context.totals()
        outcomes = {"ok": counts.completed, **counts.error_counts}
        yield _by_label("lines", "Lines checkpointed, by error code or ok.", "outcome", outcomes)
        tokens = {
            "prompt": counts.prompt_tokens,
            "cached": counts.cached_tokens,
            "completion": counts.completion_tokens,
            "copied_prompt": counts.copied_prompt_tokens,
            "copied_completion": counts.copied_completion_tokens,
        }
        yield _by_label("tokens", "Tokens of checkpointed results.", "kind", tokens)
        for event, (name, meaning) in _EVENTS.items():
            yield CounterMetricFamily(f"batchmill_{name}", meaning, events[event])
        yield _by_label("webhook_calls", "Calls to the webhook.", "outcome", webhook.calls)
        runner = self._runner
        yield GaugeMetricFamily("batchmill_shards_held", "Leases held.", len(runner.claimer.shards))
        yield GaugeMetricFamily("batchmill_requests_in_flight", "In the engine.", runner.in_flight)
        meaning = "1 if the engine has fallen back to something slow, or has refused to."
        yield GaugeMetricFamily("batchmill_fallback", meaning, int(bool(runner.switcher.warnings)))


def _by_label(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"batchmill_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
