"""The state of the services, as `doctor --json` gives it."""

from collections.abc import Callable
from typing import Any

from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.doctor.probes import ProbeResult, attempt, try_redis, try_store
from batchmill.jobs.errors import BatchmillError, Unreadable
from batchmill.jobs.settings import Settings
from batchmill.jobs.store import open_store
from batchmill.jobs.webhooks import outbox
from batchmill.jobs.webhooks.webhook import send_test


def examine(settings: Settings, call_webhook: bool = False) -> dict[str, Any]:
    """Check the services. The result has the keys `services`, `webhook`, `damage` and `ok`."""
    store = _service("store", settings.store, try_store)
    redis = _service("redis", settings.redis, try_redis)
    webhook: dict[str, Any] = {"name": "webhook", "ok": None, "detail": "not checked"}
    damage: list[Unreadable] = []
    if settings.store and store["operations"]:
        try:
            opened = open_store(settings.store)
            events = outbox.read(opened)
            webhook |= _webhook(settings, events) | {"undelivered": events.waiting}
            damage += events.damage()
            damage += find_damage(opened, thorough=True)
        except BatchmillError as error:
            store |= {"ok": False, "detail": f"FAILED: {error}"}
    if call_webhook:
        webhook |= _after_a_call(settings, webhook)
    has_failed = any(part["ok"] is False for part in (store, redis, webhook))
    return {
        "services": [store, redis],
        "webhook": webhook,
        "damage": [finding._asdict() for finding in damage],
        "ok": not has_failed and all(finding.is_newer for finding in damage),
    }


def _service(
    name: str, address: str | None, run: Callable[[str], list[ProbeResult]]
) -> dict[str, Any]:
    if address is None:
        detail = f"not set (BATCHMILL_{name.upper()})"
        return {"name": name, "ok": None, "detail": detail, "operations": []}
    results: list[ProbeResult] = []
    whole = attempt(name, lambda: results.extend(run(address)))
    if failed := [probe.name for probe in results if not probe.ok]:
        whole = ProbeResult(name, False, f"FAILED: {'; '.join(failed)}")
    return {**whole._asdict(), "operations": [probe._asdict() for probe in results]}


def _webhook(settings: Settings, events: outbox.Backlog) -> dict[str, Any]:
    """Judge the webhook by its backlog, since its owner would take a test call for an event."""
    if failure := events.failure():
        return {"ok": False, "detail": f"FAILED: {failure}"}
    if events.waiting:
        return {"ok": True, "detail": f"no call has failed; events that wait: {events.waiting:,}"}
    if settings.webhook_url:
        return {"ok": True, "detail": "no event waits"}
    return {"detail": "not set (BATCHMILL_WEBHOOK_URL)"}


def _after_a_call(settings: Settings, backlog: dict[str, Any]) -> dict[str, Any]:
    """Send a test event, and put its outcome before what the backlog has shown."""
    if not settings.webhook_url:
        return {"ok": False, "detail": "FAILED: there is none to call (BATCHMILL_WEBHOOK_URL)"}
    trouble = send_test(settings)
    call = (
        f"FAILED: the test event did not arrive ({trouble})"
        if trouble
        else "the test event arrived"
    )
    events = backlog["detail"] if "undelivered" in backlog else "no store, so no events to count"
    return {"ok": not trouble and backlog["ok"] is not False, "detail": f"{call}; {events}"}
