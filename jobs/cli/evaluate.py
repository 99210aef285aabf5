"""The commands that run evaluations, and show their reports."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from batchmill.jobs import launch
from batchmill.jobs.cli import flags
from batchmill.jobs.cli.flags import argument, option
from batchmill.jobs.cli.report import follow_evaluation, plain, print_lines, progress
from batchmill.jobs.cli.verdicts import EXIT_STATUS, say_where
from batchmill.jobs.errors import BatchmillError, UsageError
from batchmill.jobs.paths import LOCAL_STORE

if TYPE_CHECKING:
    from batchmill.jobs.client import Client
    from batchmill.jobs.evaluation.reports.runs import Run

PASS_ALL = {"allow_extra_args": True, "ignore_unknown_options": True}

Store = Annotated[str | None, option("ADDRESS", f"Or BATCHMILL_STORE. Default: ./{LOCAL_STORE}.")]
Out = Annotated[Path | None, option("DIR", "Also copy the report there.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait until the queued run has ended.")]
Side = Annotated[str, typer.Argument(help="A run's id or --out folder, with an optional :MODEL.")]


@flags.with_machine
def evaluate(
    suite: Annotated[str, argument("SUITE", "A TOML file, local or s3://….")],
    submit: Annotated[
        bool, typer.Option("--submit", help="Go through the queue, and print the run's id.")
    ] = False,
    wait: Wait = False,
    id: Annotated[str | None, option("NAME", "The run's id.")] = None,
    model: Annotated[
        list[str] | None, option("NAME=MODEL", "Score MODEL under that name. Repeatable.")
    ] = None,
    out: Out = None,
    as_json: flags.AsJson = False,
    *,
    machine: flags.MachineOptions,
    store: Store = None,
    redis: flags.Redis = None,
) -> None:
    """Score models on a suite of tasks. The same command again resumes a run that was cut off."""
    from batchmill.jobs.evaluation.execution import each, local, queued
    from batchmill.jobs.evaluation.reports import wording
    from batchmill.jobs.evaluation.suites.plan import make_plan
    from batchmill.jobs.evaluation.suites.suite import load_suite, swaps_in

    if submit and machine != flags.machine():
        raise UsageError("With --submit, the machine options are the workers' to choose.")
    if (wait and not submit) or (submit and not wait and (out or as_json)):
        raise UsageError("--wait needs --submit; with --submit, --out and --json need --wait.")
    loaded = load_suite(suite)
    swaps = swaps_in(loaded, model or ())
    if id is not None and loaded.watched and loaded.watched not in swaps:
        raise UsageError(
            "--id names one run, and 'each' makes one for every checkpoint: leave it out, or "
            f"choose a checkpoint with --model {loaded.watched}=…."
        )
    plan = each.swapped(make_plan(loaded), swaps)
    if submit and not wait:  # else the report has them
        for warning in wording.warnings(plan.versions()):
            print(plain(f"Warning: {warning}"), file=sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = flags.connect(store, redis) if submit else _connect(store)
    if plan.suite.watched:
        from batchmill.jobs.cli import checkpoints

        if submit:
            run_ids = checkpoints.submit(client, plan, as_json)
            ended = checkpoints.waited_for(client, run_ids if wait else ())
        else:
            ended = checkpoints.run_here(client, plan, machine)
        with _resumable():
            raise typer.Exit(checkpoints.present(client, ended, out, as_json))
    if submit:
        run_id = queued.submit(client, plan, id)
        print(run_id, file=sys.stderr if as_json else sys.stdout, flush=True)
        if wait:
            report(run_id, True, out, as_json, store=client.store.address)
        return
    with _resumable(), progress() as show:
        run_id = local.run_here(client, plan, machine, id, show)
    _present(client, run_id, out, as_json)


def report(
    id: Annotated[str | None, argument("[ID]", "The run's id.")] = None,
    wait: Wait = False,
    out: Out = None,
    as_json: flags.AsJson = False,
    limit: Annotated[int, option("N", "How many runs to list.", min=1)] = 50,
    store: Store = None,
) -> None:
    """Show an evaluation's report. With no id, list the runs, newest first."""
    from batchmill.jobs.evaluation.execution.waiting import waiting_reasons
    from batchmill.jobs.evaluation.reports import runs
    from batchmill.jobs.evaluation.views import table

    client = _connect(store)
    if id is not None:
        if wait:
            follow_evaluation(client, id)
        elif reason := waiting_reasons(client, [id]).get(id):
            raise BatchmillError(plain(f"{id} has not ended. Waiting: {reason}"))
        _present(client, id, out, as_json)
    if wait or out:
        raise UsageError("--wait and --out need a run's id.")
    summaries = list(islice(runs.recent(client.store), limit))
    reasons = waiting_reasons(client, [run.id for run in summaries if run.status == "running"])
    if as_json:
        rows = [
            run.model_dump(mode="json") | {"waiting_reason": reasons.get(run.id)}
            for run in summaries
        ]
        print(json.dumps(rows, indent=2))
    elif summaries:
        notes = [f"{run_id} is waiting: {reason}" for run_id, reason in reasons.items()]
        print_lines([*table.listing_lines(summaries), *notes])
    else:
        print(f"There are no evaluations in {client.store.address}.", file=sys.stderr)


def compare(
    a: Side,
    b: Side,
    threshold: Annotated[
        float | None, option("SHARE", "The loss to put up with. Default: as in B's suite.")
    ] = None,
    as_json: flags.AsJson = False,
    store: Store = None,
) -> None:
    """Test whether run B is worse than run A, item by item."""
    from batchmill.jobs.evaluation.reports.comparison import compare_runs
    from batchmill.jobs.evaluation.views import table

    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError("--threshold is between 0 and 1: 0.02 stands for 2 points.")
    (before, before_model), (after, after_model) = (_side(side, store) for side in (a, b))
    judged = compare_runs(before, after, before_model, after_model, threshold)
    if as_json:
        print(judged.model_dump_json(indent=2, ensure_ascii=True))
    else:
        print_lines(table.judged_lines(judged, with_flips=True))
    raise typer.Exit(EXIT_STATUS[judged.verdict])


def harness(context: typer.Context) -> None:
    """Run lm-evaluation-harness's own CLI, with the model type `batchmill`."""
    if find_spec("lm_eval") is None:
        raise BatchmillError("This needs the harness: pip install 'batchmill[lm-eval]'.")
    launch.replace_process([*launch.LM_EVAL, *context.args])


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the run.", file=sys.stderr)
        raise typer.Exit(130) from None


def _connect(store: str | None) -> "Client":
    return flags.connect(store or os.environ.get("BATCHMILL_STORE") or LOCAL_STORE)


def _side(text: str, store: str | None) -> tuple["Run", str | None]:
    from batchmill.jobs.evaluation.reports import runs

    name, model = text, None
    if ":" in text and not os.path.exists(text):  # noqa: PTH110 (Path.exists can raise)
        name, model = text.rsplit(":", 1)
    return runs.in_folder(name) or runs.load(_connect(store).store, name), model


def _present(client: "Client", run_id: str, out: Path | None, as_json: bool) -> NoReturn:
    from batchmill.jobs.evaluation.reports import runs
    from batchmill.jobs.evaluation.views import table

    run = runs.load(client.store, run_id)
    if as_json:
        print(run.report.model_dump_json(indent=2, ensure_ascii=True), flush=True)
    else:
        print_lines(table.report_lines(run.report))
    say_where(run, out)
    raise typer.Exit(EXIT_STATUS[run.report.outcome])
