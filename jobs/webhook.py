"""Tells the operator's address that something has ended: signed, and at least once.

Events wait in an outbox in the store. Headers and signature follow Standard Webhooks.
"""

import base64
import hmac
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

from batchmill.jobs import logs
from batchmill.jobs.documents import Document, new_token
from batchmill.jobs.settings import Settings
from batchmill.jobs.store import Store

GIVE_UP_SECONDS = 3 * 86_400
_LONGEST_PAUSE_SECONDS = 3600
_QUICK_PAUSES_SECONDS = (0.5, 1.5)
_TIMEOUT_SECONDS = 10
_OUTBOX = "outbox/"


class Letter(Document):
    id: str
    body: str
    created_at: float
    attempts: int = 0
    next_at: float = 0
    sender: str = ""


def announce(
    store: Store, settings: Settings, event_id: str, kind: str, data: dict[str, Any]
) -> None:
    """Queue an event for `deliver`, if there is a webhook. `event_id` is safe as a key."""
    if settings.webhook_url:
        now = time.time()
        event = {"id": event_id, "object": "event", "type": kind, "created_at": int(now)}
        letter = Letter(id=event_id, body=json.dumps(event | {"data": data}), created_at=now)
        store.create(f"{_OUTBOX}{event_id}.json", letter.encode())


def deliver(store: Store, settings: Settings, give_up: Callable[[], bool] = lambda: False) -> int:
    """Send the events that are due, until one fails. Returns how many arrived."""
    if not settings.webhook_url:
        return 0
    key = settings.webhook_key()
    count = 0
    for entry in store.entries(_OUTBOX):
        letter, version = Letter.read_versioned(store, entry.key)
        if give_up() or letter is None or time.time() < letter.next_at:
            continue
        letter.attempts += 1
        letter.sender = new_token()
        pause = min(
            settings.lease_seconds * 2 ** min(letter.attempts - 1, 20), _LONGEST_PAUSE_SECONDS
        )
        letter.next_at = time.time() + pause
        if not store.swap(entry.key, letter.encode(), version):
            continue
        trouble = _send(settings.webhook_url, key, letter)
        for pause in _QUICK_PAUSES_SECONDS if letter.attempts == 1 else ():
            if trouble and not give_up():
                time.sleep(pause)
                trouble = _send(settings.webhook_url, key, letter)
        if trouble and time.time() < letter.created_at + GIVE_UP_SECONDS:
            logs.warning("webhook_delayed", f"The webhook failed: {trouble}.", webhook=letter.id)
            break
        store.delete(entry.key)
        if trouble:
            logs.warning("webhook_dropped", f"The webhook failed: {trouble}.", webhook=letter.id)
        else:
            logs.info("webhook_sent", "The webhook was called.", webhook=letter.id)
            count += 1
    return count


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _send(url: str, key: bytes, letter: Letter) -> str | None:
    """What went wrong, in words that do not give the address away."""
    now = int(time.time())
    signature = hmac.digest(key, f"{letter.id}.{now}.{letter.body}".encode(), "sha256")
    headers = {
        "content-type": "application/json",
        "user-agent": "batchmill",
        "webhook-id": letter.id,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    try:
        request = urllib.request.Request(url, letter.body.encode(), headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        return f"status {error.code}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return type(getattr(error, "reason", error)).__name__
    return None
