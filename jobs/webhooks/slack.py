"""An event as a message for one of Slack's incoming webhooks.

Users' text goes only into `plain_text` objects, escaped, where Slack makes no mention, link or
markup of it.
"""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

_HEADER_LIMIT, _SECTION_LIMIT = 150, 3000  # Slack refuses a whole message that exceeds one
_LINE_LIMIT = 900
_ROOM_FOR_COUNT = 30


class _Words(NamedTuple):
    title: str
    paragraphs: Sequence[Sequence[str]] = ()
    link: str = "Open the dashboard"


def message(kind: str, data: dict[str, Any]) -> dict[str, Any]:
    words = _in_words(kind, data)
    title = _fitted(words.title, _HEADER_LIMIT)
    texts = [_plain(_paragraph(lines)) for lines in words.paragraphs if lines]
    if url := data.get("url"):
        link = f"<{html.escape(url, quote=False)}|{words.link}>"
        texts.append({"type": "mrkdwn", "text": link, "verbatim": True})
    sections = [{"type": "section", "text": text} for text in texts]
    return {
        "text": title,  # for notifications
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": [{"type": "header", "text": _plain(title)}, *sections],
    }


def _in_words(kind: str, data: dict[str, Any]) -> _Words:
    subject, _, outcome = kind.partition(".")
    match subject:
        case "batch":
            return _job(outcome, data)
        case "evaluation":
            return _evaluation(outcome, data)
        case "schedule":
            title = f"Scheduled run {outcome}: {data['schedule']}"
            return _Words(title, [[f"Run: {data['id']}", data["reason"]]], "Open the schedule")
    facts = [f"{name}: {value}" for name, value in data.items() if name != "url"]
    return _Words(f"Batchmill: {kind}", [facts])


def _job(status: str, data: dict[str, Any]) -> _Words:
    counts = data["request_counts"]
    if status == "completed" and counts["failed"]:
        status = "completed with failures"
    lines = "Lines: {total:,} in all, {completed:,} succeeded, {failed:,} failed".format(**counts)
    labels = [f"{key}: {value}" for key, value in data["metadata"].items()]
    return _Words(f"Job {status}: {data['id']}", [[lines], labels], "Open the job")


def _evaluation(outcome: str, data: dict[str, Any]) -> _Words:
    subject, facts = data["suite"], [f"Run: {data['id']}"]
    if checkpoint := data.get("checkpoint"):
        subject = f"{checkpoint['name']} in {subject}"
        facts.insert(0, f"Checkpoint: {checkpoint['address']}")
    if data["schedule"]:
        facts.append(f"Schedule: {data['schedule']}")
    if "url" not in data:
        facts.append(f"Report: {data['report']}")
    return _Words(f"Evaluation {outcome}: {subject}", [data["reasons"], facts], "Open the report")


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": text, "emoji": False}


def _paragraph(lines: Sequence[str]) -> str:
    shown: list[str] = []
    for line in (_fitted(line, _LINE_LIMIT) for line in lines):
        if _length("\n".join([*shown, line])) > _SECTION_LIMIT - _ROOM_FOR_COUNT:
            shown.append(f"… and {len(lines) - len(shown):,} more")
            break
        shown.append(line)
    return "\n".join(shown)


def _fitted(text: str, limit: int) -> str:
    """The text on one line, escaped, and cut between characters so that no entity is split."""
    line = " ".join("".join(it if it.isprintable() else " " for it in text[: 2 * limit]).split())
    pieces = [html.escape(character, quote=False) for character in line]
    excess = _length("".join(pieces)) - limit
    if excess <= 0 and len(text) <= 2 * limit:
        return "".join(pieces)
    while excess >= 0:
        excess -= _length(pieces.pop())
    return "".join(pieces) + "…"


def _length(text: str) -> int:
    """In UTF-16 units, the larger of the two ways to count an emoji."""
    return len(text.encode("utf-16-le")) // 2
