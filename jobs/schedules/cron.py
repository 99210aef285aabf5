"""When a cron line is due, by the rules of Debian's cron."""

from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from batchmill.jobs.errors import UsageError

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        reason = "give a name such as Europe/Paris or UTC"
        raise UsageError(f"--timezone: there is no time zone {name[:80]!r}; {reason}.") from None


def due_times(cron: str, timezone: str, after: float) -> Iterator[float]:
    """The due times after `after`, as strictly increasing Unix times."""
    fields = _SHORTHANDS.get(cron.strip().lower(), cron)
    try:
        if len(fields.split()) != 5:
            raise CronSimError("Wrong number of fields")
        moments = CronSim(fields, datetime.fromtimestamp(after, zone(timezone)))
    except CronSimError as error:
        raise UsageError(
            f"--cron {cron[:80]!r}: {str(error).lower()}. It takes a minute, an hour, a day, a "
            "month and a weekday, such as '0 2 * * *'."
        ) from None
    for moment in moments:
        # A repeated hour can bring back a time that is past, and a skipped one merges two.
        if moment.timestamp() > after:
            yield (after := moment.timestamp())


def next_due(cron: str, timezone: str, after: float) -> float:
    for due_at in due_times(cron, timezone, after):
        return due_at
    raise UsageError(f"--cron {cron[:80]!r} is never due.")


def local_time(moment: float, timezone: str) -> str:
    return f"{datetime.fromtimestamp(moment, zone(timezone)):%Y-%m-%d %H:%M %Z}"
