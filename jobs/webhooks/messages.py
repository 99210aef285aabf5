"""The body that is sent for a stored event: in the operator's format, with a link to its page."""

import json
from typing import Any
from urllib.parse import quote

from batchmill.jobs.settings import Settings
from batchmill.jobs.webhooks import slack
from batchmill.jobs.webhooks.outbox import OutboxEvent


def body_of(event: OutboxEvent, settings: Settings) -> str:
    content = json.loads(event.body)
    kind, data = content["type"], content["data"]
    if settings.public_url:
        data["url"] = settings.public_url.rstrip("/") + _page(kind, data)
    return json.dumps(slack.message(kind, data) if settings.webhook_format == "slack" else content)


def _page(kind: str, data: dict[str, Any]) -> str:
    match kind.partition(".")[0]:
        case "batch":
            return f"/jobs/{quote(data['id'])}"
        case "evaluation":
            return f"/evaluations/{quote(data['id'])}"
        case "schedule":
            return f"/schedules#{quote(data['schedule'])}"
    return "/"
