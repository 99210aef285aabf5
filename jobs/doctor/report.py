"""The state of the services, as `doctor --json` gives it."""

from collections.abc import Callable
from typing import Any

from batchmill.jobs.broker.queues import Queues
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.doctor.outcomes import ProbeResult, attempt
from batchmill.jobs.doctor.queue import try_redis
from batchmill.jobs.doctor.store import try_store
from batchmill.jobs.errors import BatchmillError, Unreadable
from batchmill.jobs.settings import Settings
from batchmill.jobs.store import open_store
from batchmill.jobs.store.versioned import check_store
from batchmill.jobs.webhooks import outbox


def examine(settings: Settings) -> dict[str, Any]:
    """Check the services. The result has the keys `services`, `webhook`, `damage` and `ok`."""
    store = _service("store", settings.store, _store_outcomes)
    redis = _service("redis", settings.redis, _redis_outcomes)
    webhook: dict[str, Any] = {"name": "webhook", "ok": None, "detail": "not checked"}
    damage: list[Unreadable] = []
    if settings.store and store["operations"]:
        try:
            opened = open_store(settings.store)
            events = outbox.read(opened)
            webhook |= _webhook(settings, events)
            damage += events.damage()
            damage += find_damage(opened, thorough=True)
        except BatchmillError as error:
            store |= {"ok": False, "detail": f"FAILED: {error}"}
    has_failed = any(part["ok"] is False for part in (store, redis, webhook))
    return {
        "services": [store, redis],
        "webhook": webhook,
        "damage": [finding._asdict() for finding in damage],
        "ok": not has_failed and all(finding.is_newer for finding in damage),
    }


def _store_outcomes(address: str) -> list[ProbeResult]:
    store = open_store(address)
    check_store(store)
    return try_store(store)


def _redis_outcomes(url: str) -> list[ProbeResult]:
    queues = Queues(url)
    queues.check()
    return try_redis(queues)


def _service(
    name: str, address: str | None, run: Callable[[str], list[ProbeResult]]
) -> dict[str, Any]:
    if address is None:
        detail = f"not set (BATCHMILL_{name.upper()})"
        return {"name": name, "ok": None, "detail": detail, "operations": []}
    outcomes: list[ProbeResult] = []
    whole = attempt(name, lambda: outcomes.extend(run(address)))
    if failed := [probe.name for probe in outcomes if not probe.ok]:
        whole = ProbeResult(name, False, f"FAILED: {'; '.join(failed)}")
    return {**whole._asdict(), "operations": [probe._asdict() for probe in outcomes]}


def _webhook(settings: Settings, events: outbox.Backlog) -> dict[str, Any]:
    """Judge the webhook by its backlog, since its owner would take a test call for an event."""
    if failure := events.failure():
        return {"ok": False, "detail": f"FAILED: {failure}"}
    if events.waiting:
        return {"ok": True, "detail": f"no call has failed; events that wait: {events.waiting:,}"}
    if settings.webhook_url:
        return {"ok": True, "detail": "no event waits"}
    return {"detail": "not set (BATCHMILL_WEBHOOK_URL)"}
