"""Renders the pages in this folder. Every value is escaped."""

import base64
import hashlib
import time
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import HTMLResponse

REFRESH_SECONDS = 5
PAGE_ROWS = 25
_NOTHING = "\N{EN DASH}"
_FOLDER = Path(__file__).parent

# Each page holds its style and icon, since a caller who is refused could not fetch them.
_STYLE = (_FOLDER / "style.css").read_text("utf-8")
_ICON = base64.b64encode((_FOLDER / "icon.svg.jinja").read_bytes()).decode()
STYLE_HASH = "sha256-" + base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()


def number(value: float | None) -> str:
    if value is None:
        return _NOTHING
    if isinstance(value, int) or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{number(count)} {unit}"


def duration(seconds: float | None) -> str:
    """A duration in its two largest units."""
    if seconds is None:
        return _NOTHING
    minutes, seconds = divmod(max(round(seconds), 1), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (seconds, "s")]
    first = next(index for index, (amount, _) in enumerate(parts) if amount)
    return " ".join(f"{amount:,} {unit}" for amount, unit in parts[first : first + 2] if amount)


def distance(moment: float) -> str:
    seconds = moment - time.time()
    roughly = " ".join(duration(abs(seconds)).split()[:2])
    return f"in {roughly}" if seconds > 1 else f"{roughly} ago"


def utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"


_pages = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_FILTERS = number, counted, size, duration, distance, utc
_pages.filters |= {show.__name__: show for show in _FILTERS}
_pages.globals |= {"nothing": _NOTHING, "live": None}
_pages.globals |= {"style": _STYLE, "icon": f"data:image/svg+xml;base64,{_ICON}"}
_pages.globals["parts"] = _pages.get_template("parts.html").module  # the shared macros


def render(name: str, /, **values: object) -> bytes:
    text = _pages.get_template(name).render(values, refresh_seconds=REFRESH_SECONDS)
    return text.encode(errors="replace")


def html(name: str, /, **values: object) -> HTMLResponse:
    return HTMLResponse(render(name, **values))
