"""`batchmill eval` on a suite with `each`. It is imported only then."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from batchmill.jobs.cli.flags import MachineOptions
from batchmill.jobs.cli.report import follow_evaluation, plain, print_lines, progress
from batchmill.jobs.cli.verdicts import EXIT_STATUS, say_where
from batchmill.jobs.client import Client
from batchmill.jobs.evaluation.execution import each, local
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.evaluation.views import table


def run_here(client: Client, plan: Plan, machine: MachineOptions) -> Iterator[str]:
    """Yield each run's id as it ends."""
    if not (due := _survey(client, plan).due):
        local.call_webhook(client)  # the last checkpoint's alert may not have arrived
    for run_id, checkpoint in due.items():
        with progress() as show:
            has_report = each.run_here(client, plan, run_id, checkpoint, machine, show)
        if has_report:
            yield run_id


def submit(client: Client, plan: Plan, as_json: bool) -> list[str]:
    """Queue what is due. Returns those runs, after any earlier ones that have no report yet."""
    found = _survey(client, plan)
    run_ids = [run.id for run in found.under_way if not runs.report(client.store, run.id)]
    for run_id in each.submit(client, plan, found):
        print(run_id, file=sys.stderr if as_json else sys.stdout, flush=True)
        run_ids.append(run_id)
    return run_ids


def waited_for(client: Client, run_ids: Iterable[str]) -> Iterator[str]:
    for run_id in run_ids:
        follow_evaluation(client, run_id)
        yield run_id


def present(client: Client, run_ids: Iterable[str], out: Path | None, as_json: bool) -> int:
    """Show each report as it comes. Returns the worst one's exit status."""
    ended = []
    for run_id in run_ids:
        run = runs.load(client.store, run_id)
        if not as_json:
            print_lines([*table.report_lines(run.report), ""])
        say_where(run, out / run_id if out else None)
        ended.append(run)
    if out and ended:
        say_where(ended[-1], out)
    if as_json:
        print(json.dumps([run.report.model_dump(mode="json") for run in ended], indent=2))
    elif len(ended) > 1:
        print_lines(table.listing_lines(run.report.summary() for run in ended))
    outcomes = (run.report.outcome for run in ended)
    return EXIT_STATUS[max(outcomes, key=list(EXIT_STATUS).index, default="pass")]


def _survey(client: Client, plan: Plan) -> each.Survey:
    found = each.survey(client.store, plan.suite)
    notes = found.notes()
    if under_way := [run.id for run in found.under_way if not runs.report(client.store, run.id)]:
        notes.append(f"In the queue already: {', '.join(under_way)}.")
    if found.matched and not found.due:
        notes.append("There is no new whole checkpoint.")
    for note in notes:
        print(plain(note), file=sys.stderr)
    return found
