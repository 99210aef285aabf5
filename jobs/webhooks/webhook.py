"""Tells the operator's address that something has ended: signed, and at least once.

Headers and signature follow Standard Webhooks. Each event is sent from its own thread, so that
one which fails or hangs holds up no other.
"""

import base64
import hmac
import http.client
import re
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, StoreError
from batchmill.jobs.settings import Settings
from batchmill.jobs.store import Store
from batchmill.jobs.store.claim import TimedClaim
from batchmill.jobs.store.versioned import new_token
from batchmill.jobs.webhooks import messages, outbox
from batchmill.jobs.webhooks.outbox import OutboxEvent

_LONGEST_PAUSE_SECONDS = 3600
_QUICK_PAUSES_SECONDS = (0.5, 1.5)
_TIMEOUT_SECONDS = 10
_WAIT_FOR_NEW_SECONDS = 5
_WAIT_FOR_RETRIES_SECONDS = 1
_AT_ONCE = 8
_SLACK_ERROR = re.compile(rb"[a-z]+(_[a-z]+)+")  # such as channel_not_found

calls: Counter[str] = Counter(ok=0, failed=0)  # by this process, for its metrics


def announce(
    store: Store, settings: Settings, event_id: str, kind: str, data: dict[str, Any]
) -> None:
    """Queue an event for `deliver`, if the webhook wants it. `event_id` is evt_ and hex digits."""
    if settings.wants_event(kind):
        outbox.add(store, OutboxEvent.of(event_id, kind, data))


def deliver(store: Store, settings: Settings, give_up: Callable[[], bool] = lambda: False) -> int:
    """Send the events that are due, new ones first. Returns how many have arrived so far.

    Slow calls and quick retries go on in the background. Raises Damaged only after the rest.
    """
    if not settings.webhook_url:
        return 0
    backlog = outbox.read(store)
    deliveries = []
    for event, version in backlog.events:
        if settings.wants_event(event.kind):
            deliveries.append(_Delivery(store, settings, event, version))
        else:  # it was queued before the filter was set
            store.delete(event.key)
    due = [delivery for delivery in deliveries if delivery.is_due]
    due.sort(key=lambda delivery: delivery.event.next_at)
    new = [delivery for delivery in due if delivery.is_new]
    new.sort(key=lambda delivery: -delivery.event.created_at)
    for start in range(0, len(new), _AT_ONCE):
        if give_up() or not _start(store, new[start : start + _AT_ONCE], _WAIT_FOR_NEW_SECONDS):
            break
    retries = [delivery for delivery in due if not delivery.is_new]
    deadline = time.monotonic() + _WAIT_FOR_RETRIES_SECONDS
    while retries and not give_up() and time.monotonic() < deadline:
        _start(store, retries[:_AT_ONCE], _WAIT_FOR_RETRIES_SECONDS)
        del retries[:_AT_ONCE]
    for entry in backlog.damaged:
        if entry.modified_at < time.time() - outbox.KEPT_SECONDS:
            store.delete(entry.key)
    if damage := backlog.damage():
        raise Damaged(damage[0].message)
    return sum(delivery.has_arrived for delivery in due)


def send_test(settings: Settings) -> str | None:
    """Make one call, whatever the filter, and store nothing. Returns what went wrong."""
    data = {"message": "This is a test from batchmill doctor."}
    return _send(settings, OutboxEvent.of(f"evt_{new_token()}", "webhook.test", data))


def finish_calls(give_up: Callable[[], bool]) -> None:
    """Wait for the calls under way, in a process that will exit without joining its threads."""
    for thread in threading.enumerate():
        while isinstance(thread, _Delivery) and thread.is_alive() and not give_up():
            thread.join(0.1)


def _start(store: Store, deliveries: list["_Delivery"], seconds: float) -> bool:
    """Claim and start deliveries. Returns whether each first call ended within `seconds`."""
    ours = list(filter(None, store.map(_Delivery.claim, deliveries)))
    for delivery in ours:
        delivery.start()
    deadline = time.monotonic() + seconds
    return all(each.has_tried.wait(max(deadline - time.monotonic(), 0)) for each in ours)


class _Delivery(threading.Thread):
    def __init__(self, store: Store, settings: Settings, event: OutboxEvent, version: str) -> None:
        super().__init__(name="webhook", daemon=False)
        self.event = event
        self._claim = TimedClaim(settings.patience(event.attempts), _LONGEST_PAUSE_SECONDS)
        self.is_due = self._claim.may_replace(event.next_at)
        self.is_new = event.attempts == 0
        self.has_tried = threading.Event()
        self.has_arrived = False
        self._store = store
        self._settings = settings
        self._version = version

    def claim(self) -> "_Delivery | None":
        """Put off the next attempt first, so that other ticks leave the event alone."""
        self.event.sender, self.event.next_at = self._claim.holder, self._claim.deadline()
        self.event.attempts += 1
        return self if self._save() else None

    def run(self) -> None:
        try:
            for pause in (0, *_QUICK_PAUSES_SECONDS) if self.is_new else (0,):
                time.sleep(pause)
                if self._attempt():
                    break
                self.has_tried.set()
        except StoreError as error:
            logs.warning("webhook_unrecorded", str(error), webhook=self.event.id)
        finally:
            self.has_tried.set()

    def _attempt(self) -> bool:
        """Make one call. Returns whether there is nothing more to do for now."""
        event, settings = self.event, self._settings
        started_at = time.monotonic()
        trouble = _send(settings, event)
        calls["failed" if trouble else "ok"] += 1
        if trouble and time.time() < event.created_at + outbox.KEPT_SECONDS:
            is_slow = time.monotonic() - started_at > _WAIT_FOR_NEW_SECONDS
            logs.warning("webhook_delayed", f"The webhook failed: {trouble}.", webhook=event.id)
            is_news, event.trouble = trouble != event.trouble, trouble
            return (is_news and not self._save()) or is_slow
        self._store.delete(event.key)
        if trouble:
            logs.warning("webhook_dropped", f"The webhook failed: {trouble}.", webhook=event.id)
        else:
            logs.info("webhook_sent", "The webhook was called.", webhook=event.id)
            self.has_arrived = True
        return True

    def _save(self) -> bool:
        version = self._store.swap(self.event.key, self.event.encode(), self._version)
        self._version = version or self._version
        return version is not None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _send(settings: Settings, event: OutboxEvent) -> str | None:
    """POST the event. Returns what went wrong, in words that do not give the address away."""
    now, body = int(time.time()), messages.body_of(event, settings)
    headers = {
        "content-type": "application/json",
        "user-agent": "batchmill",
        "webhook-id": event.id,
        "webhook-timestamp": str(now),
    }
    if key := settings.webhook_key():
        signature = hmac.digest(key, f"{event.id}.{now}.{body}".encode(), "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    try:
        request = urllib.request.Request(str(settings.webhook_url), body.encode(), headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        with error:
            return f"status {error.code}{_slack_cause(error)}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return type(getattr(error, "reason", error)).__name__
    return None


def _slack_cause(reply: urllib.error.HTTPError) -> str:
    """Only Slack's own word is passed on, since a proxy's page may quote the secret address."""
    with suppress(OSError, http.client.HTTPException):
        if word := _SLACK_ERROR.fullmatch(reply.read(80).strip()):
            return f", {word[0].decode()}"
    return ""
