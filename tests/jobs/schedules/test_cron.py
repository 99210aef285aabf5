from datetime import UTC, datetime
from itertools import islice

import pytest

from batchmill.jobs.errors import UsageError
from batchmill.jobs.schedules.cron import due_times, next_due


def at(text):
    return datetime.fromisoformat(f"2026-{text}").replace(tzinfo=UTC).timestamp()


# Paris skips from 02:00 to 03:00 on 29 March (01:00 UTC), and has 02:00 twice on 25 October.
@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "03-28 00:00", ["03-28 01:30", "03-29 01:00", "03-30 00:30"]),
        ("0 2,3 * * *", "03-29 00:00", ["03-29 01:00", "03-30 00:00", "03-30 01:00"]),
        ("30 2 * * *", "10-24 00:00", ["10-24 00:30", "10-25 00:30", "10-26 01:30"]),
        ("30 2 * * *", "10-25 01:10", ["10-26 01:30", "10-27 01:30"]),
        ("0 * * * *", "10-24 23:30", ["10-25 00:00", "10-25 01:00", "10-25 02:00"]),
        ("0 12 13 * fri", "01-08 00:00", ["01-09 11:00", "01-13 11:00", "01-16 11:00"]),
        ("@daily", "01-01 00:00", ["01-01 23:00", "01-02 23:00"]),
    ],
)
def test_due_times_follow_the_local_clock(cron, after, expected):
    times = due_times(cron, "Europe/Paris", at(after))
    assert list(islice(times, len(expected))) == list(map(at, expected))


@pytest.mark.parametrize(
    ("cron", "timezone", "hint"),
    [
        ("0 2 * *", "UTC", "number of fields"),
        ("0 0 2 * * *", "UTC", "number of fields"),
        ("0 25 * * *", "UTC", "hour"),
        ("0 0 30 2 *", "UTC", "day-of-month"),
        ("0 2 * * *", "Paris", "no time zone"),
        ("0 2 * * *", "Europe", "no time zone"),
        ("0 2 * * *", "../etc", "no time zone"),
    ],
)
def test_a_wrong_line_or_zone_is_refused(cron, timezone, hint):
    with pytest.raises(UsageError, match=hint):
        next_due(cron, timezone, 0)
