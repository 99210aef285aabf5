"""One run for each due time.

One conditional write moves a schedule past a due time, and leaves a claim in its place. The claim
goes only when the run exists, and the run's id is made of the due time, so whoever finds a stale
claim can safely start it again.
"""

import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile

from batchmill.jobs import logs
from batchmill.jobs.client import Client
from batchmill.jobs.errors import BatchmillError, QueueUnavailable, StoreError, StoreUnavailable
from batchmill.jobs.schedules import cron, registry
from batchmill.jobs.schedules.registry import Firing, FiringClaim, Schedule
from batchmill.jobs.schedules.starting import Started, start
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.store.claim import TimedClaim
from batchmill.jobs.store.versioned import new_token
from batchmill.jobs.webhooks import webhook

MAX_ATTEMPTS = 8
_CLOCK_SLACK_SECONDS = 120


def fire(client: Client, name: str) -> int:
    """Deal with whatever is due, and say how many runs that started."""
    started = 0
    while schedule := _claim(client, name):
        started += sum(run.outcome == "started" for run in _carry_out(client, schedule))
    return started


def run_now(client: Client, name: str) -> str:
    """Start an extra run, even while the schedule is paused. Returns its id.

    A suite with `each` starts any number, and their ids come one to a line.
    """
    now = time.time()
    firing = Firing(id=f"{_run_id(name, now)}-{new_token()[:6]}", due_at=now)
    started = start(client, registry.load(client.store, name), firing)
    registry.update(client.store, name, lambda schedule: _record(schedule, started))
    return "\n".join(run.id for run in started.runs)


def _record(schedule: Schedule, started: Started) -> None:
    schedule.notes = started.notes
    for run in started.runs:
        schedule.record_run(run)


def _run_id(name: str, due_at: float) -> str:
    return f"{name}-{datetime.fromtimestamp(due_at, UTC):%Y%m%dT%H%MZ}"


def _claim(client: Client, name: str) -> Schedule | None:
    """Claim the schedule's due firing, if it has one and no other tick has claimed it."""
    store, now = client.store, time.time()
    schedule, version = registry.read(store, name)
    if schedule is None:
        return None
    stale = schedule.claim
    attempts = stale.attempts + 1 if stale else 0
    claim = TimedClaim(client.settings.patience(attempts))
    if stale:
        if not claim.may_replace(stale.until):
            return None
        firing = stale.firing
    elif schedule.next_at is not None and schedule.next_at <= now:
        firing = _advance(store, schedule, schedule.next_at, now)
    else:
        _correct_next_time(store, schedule, version, now)
        return None
    schedule.claim = FiringClaim(
        firing=firing, holder=claim.holder, until=claim.deadline(), attempts=attempts
    )
    return schedule if store.swap(registry.key_of(name), schedule.encode(), version) else None


def _correct_next_time(store: Store, schedule: Schedule, version: str | None, now: float) -> None:
    """A tick whose clock ran ahead may have moved the schedule past times that are yet to come."""
    latest = cron.next_due(schedule.cron, schedule.timezone, now + _CLOCK_SLACK_SECONDS)
    if schedule.next_at is not None and schedule.next_at > latest:
        times = cron.due_times(schedule.cron, schedule.timezone, now)
        fired = {run.due_at for run in schedule.runs}
        next_at = next(due_at for due_at in times if due_at not in fired)
        if next_at < schedule.next_at:
            schedule.next_at = next_at
            store.swap(registry.key_of(schedule.name), schedule.encode(), version)


def _advance(store: Store, schedule: Schedule, due_at: float, now: float) -> Firing:
    """Move the schedule to its first due time after `now`. All missed times share one run."""
    later = cron.due_times(schedule.cron, schedule.timezone, due_at)
    *missed, latest = due_at, *takewhile(lambda moment: moment <= now, later)
    schedule.next_at = cron.next_due(schedule.cron, schedule.timezone, now)
    firing = Firing(id=_run_id(schedule.name, latest), due_at=latest, missed=len(missed))
    last = schedule.last_started if schedule.skip_if_running else None
    if last and registry.status_of(store, last).status == registry.RUNNING:
        firing.outcome, firing.reason = "skipped", f"The run {last.id} has not ended."
    return firing


def _carry_out(client: Client, schedule: Schedule) -> list[Firing]:
    assert schedule.claim is not None
    claim, store, key = schedule.claim, client.store, registry.key_of(schedule.name)
    firing = claim.firing.model_copy()
    started = Started([firing], schedule.notes)
    try:
        attempt = _try_to_start(client, schedule, claim) if firing.outcome == "started" else started
    except (StoreUnavailable, QueueUnavailable):
        with suppress(StoreError):
            Schedule.update(store, key, lambda stored: _release(stored, claim))
        raise
    if isinstance(attempt, str):
        firing.outcome, firing.reason = "failed", attempt
    else:
        started = attempt

    facts = {"schedule": schedule.name, "id": firing.id, "missed": firing.missed}
    if firing.outcome == "started":
        for run in started.runs:
            logs.info("schedule_fired", "A schedule has started a run.", **facts | {"id": run.id})
    else:
        logs.warning(f"schedule_{firing.outcome}", "A schedule has started no run.", **facts)
        event_id, kind = f"evt_{digest(firing.id)}", f"schedule.{firing.outcome}"
        webhook.announce(store, client.settings, event_id, kind, facts | {"reason": firing.reason})

    def settle(stored: Schedule) -> None:
        if stored.claim and stored.claim.firing.id == firing.id:
            stored.claim = None
            _record(stored, started)

    Schedule.update(store, key, settle)
    return started.runs


def _try_to_start(client: Client, schedule: Schedule, claim: FiringClaim) -> Started | str:
    """Start the run. Returns why it cannot start instead, if waiting would not help."""
    if claim.attempts >= MAX_ATTEMPTS:
        return f"{MAX_ATTEMPTS} ticks died or stalled while they read its input."
    try:
        return start(client, schedule, claim.firing)
    except (StoreUnavailable, QueueUnavailable):
        raise
    except BatchmillError as error:
        return str(error)
    except Exception as error:  # or this schedule would break every tick from now on
        logs.fault("schedule_fault", "A run could not be started.", schedule=schedule.name)
        return f"The run could not be started ({type(error).__name__})."


def _release(schedule: Schedule, claim: FiringClaim) -> None:
    """An outage is nobody's fault: the next tick tries again, and the attempt does not count."""
    if schedule.claim and schedule.claim.holder == claim.holder:
        schedule.claim.until, schedule.claim.attempts = 0, claim.attempts - 1
