"""`batchmill schedule`: suites and inputs that `tick` starts at set times."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchmill.jobs.cli import flags, report
from batchmill.jobs.cli.flags import argument, option
from batchmill.jobs.errors import Unreadable

if TYPE_CHECKING:
    from batchmill.jobs.schedules.registry import Firing, RunStatus, Schedule
    from batchmill.jobs.store import Store

app = typer.Typer(help="Run a suite or an input at set times.", no_args_is_help=True)

Name = Annotated[str, argument("NAME", "The schedule's name.")]


@app.command()
@flags.with_job_options(
    "model base quantize dtype kv_dtype set template id_column input_format seed date queue "
    "labels schema embed limit "
    "priority expires_in sampling_defaults reuse shard_size metadata"
)
def add(
    name: Name,
    source: Annotated[str, argument("SOURCE", "A suite (.toml) or an input, local or s3://….")],
    cron: Annotated[str, option("LINE", "Five fields, such as '0 2 * * *'.")],
    timezone: Annotated[str, option("ZONE", "Such as Europe/Paris.")] = "UTC",
    skip_if_running: Annotated[
        bool, typer.Option("--skip-if-running", help="Start no run until the last has ended.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite its namesake.")] = False,
    *,
    options: flags.LazyJobOptions,
    store: flags.Store = None,
) -> None:
    """Add a schedule. The job options are for a plain input."""
    from batchmill.jobs.schedules import editing

    draft = editing.draft(name, cron, timezone, source, skip_if_running)
    schedule = editing.add(flags.connect(store).store, draft, options(), replace)
    if schedule.copies or schedule.suite:
        note = "Local files were copied into the store; after an edit, add it again with --replace."
        print(note, file=sys.stderr)
    _say_when(schedule)


@app.command("list")
def list_schedules(as_json: flags.AsJson = False, store: flags.Store = None) -> None:
    """List the schedules, with their next and last runs."""
    from batchmill.jobs.evaluation.views.table import columns
    from batchmill.jobs.schedules import registry

    opened = flags.connect(store).store
    schedules = registry.listing(opened)
    if as_json:
        print(json.dumps([_facts(opened, schedule) for schedule in schedules], indent=2))
        return
    if not schedules:
        print("There are no schedules.", file=sys.stderr)
        return
    rows = [["NAME", "CRON", "TIMEZONE", "NEXT", "LAST", "STATUS", "SOURCE"]]
    notes = []
    for schedule in schedules:
        if isinstance(schedule, Unreadable):
            rows.append([schedule.name, "-", "-", "-", "-", schedule.status, "-"])
            notes.append(schedule.message)
            continue
        last = ["-", "-"]
        for run in schedule.runs[:1]:
            found = registry.status_of(opened, run)
            last = [run.id, found.status]
            notes += [f"{run.id}: {note}" for note in _notes(run, found)]
        notes += [f"{schedule.name}: {note}" for note in schedule.notes or ()]
        timing = schedule.cron, schedule.timezone, _next(schedule)
        rows.append([schedule.name, *timing, *last, schedule.source])
    report.print_lines(columns(rows) + notes)


@app.command()
def remove(name: Name, store: flags.Store = None) -> None:
    """Remove a schedule. Its runs stay."""
    from batchmill.jobs.schedules import editing

    editing.remove(flags.connect(store).store, name)


@app.command()
def pause(name: Name, store: flags.Store = None) -> None:
    """Start no runs until it is resumed."""
    from batchmill.jobs.schedules import editing

    _say_when(editing.pause(flags.connect(store).store, name))


@app.command()
def resume(name: Name, store: flags.Store = None) -> None:
    """Go on from the next due time."""
    from batchmill.jobs.schedules import editing

    _say_when(editing.resume(flags.connect(store).store, name))


@app.command()
def run_now(name: Name, store: flags.Store = None, redis: flags.Redis = None) -> None:
    """Start an extra run, and print its id."""
    from batchmill.jobs.schedules import firing

    if run_ids := firing.run_now(flags.connect(store, redis), name):
        print(run_ids)
    else:
        print("There is no new whole checkpoint: see `batchmill schedule list`.", file=sys.stderr)


def _say_when(schedule: "Schedule") -> None:
    state = "is paused" if schedule.paused else f"is next due at {_next(schedule)}"
    print(f"{schedule.name} {state}.", file=sys.stderr)


def _next(schedule: "Schedule") -> str:
    from batchmill.jobs.schedules.cron import local_time

    return "paused" if schedule.next_at is None else local_time(schedule.next_at, schedule.timezone)


def _notes(run: "Firing", found: "RunStatus") -> Iterator[str]:
    """What a run's status does not say."""
    if run.reason:
        yield run.reason
    if (counts := found.counts) and counts.failed:
        some = f"{counts.failed:,} of {counts.total:,} lines"
        yield f"{some if counts.completed else 'Every line'} failed."
    if run.missed:
        times = "1 due time" if run.missed == 1 else f"{run.missed:,} due times"
        yield f"{times} before it passed with no tick."


def _facts(store: "Store", schedule: "Schedule | Unreadable") -> dict[str, Any]:
    from batchmill.jobs.schedules.registry import status_of

    if isinstance(schedule, Unreadable):
        return {"name": schedule.name, "status": schedule.status, "reason": schedule.message}
    shown = {"name", "cron", "timezone", "kind", "source", "skip_if_running", "next_at", "notes"}
    runs = []
    for run in schedule.runs:
        found = status_of(store, run)
        counts = found.counts and found.counts.model_dump()
        facts = run.model_dump(exclude={"outcome"})
        runs.append(facts | {"status": found.status, "request_counts": counts})
    return schedule.model_dump(include=shown) | {"paused": schedule.paused, "runs": runs}
