"""The commands that start a job."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from batchmill.jobs.cli import flags, report, tables
from batchmill.jobs.cli.flags import option
from batchmill.jobs.launch import LocalRunner


@flags.with_machine
@flags.with_job_options()
def run(
    context: typer.Context,
    input: flags.Input,
    out: flags.Out,
    *,
    options: flags.LazyJobOptions,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Discard another job's answers in DIR, rather than move them aside."
        ),
    ] = False,
    format: tables.Format = "jsonl",
    row_per_choice: tables.RowPerChoice = False,
    machine: flags.MachineOptions,
    checkpoint_seconds: flags.CheckpointSeconds = None,
) -> None:
    """Run a job on this machine, with no services. The same command again resumes it."""
    tables.check(format, row_per_choice)
    flags.export_settings(checkpoint_seconds=checkpoint_seconds)
    _interrupt_on_signals()
    if is_sample := bool(context.params["limit"]):
        from batchmill.jobs.local.sample import folder_for_sample

        out = folder_for_sample(out)
    try:
        with LocalRunner(out, machine) as runner:  # first, so that the engine starts meanwhile
            from batchmill.jobs.local.run import check_apart, run_job
            from batchmill.jobs.state.job import ERRORS
            from batchmill.jobs.store import open_store
            from batchmill.jobs.submit.sources import input_files

            check_apart(input, out, format)
            job_options = options()
            with report.progress() as show:
                files = input_files(input)
                manifest = run_job(
                    runner, files, job_options, show, overwrite=overwrite, on_move=_say_moved
                )
            runner.stop()  # it may hold a model although nothing had to run
            store = open_store(str(runner.store))
            tables.write(store, manifest.id, out, format, row_per_choice, partial=False)
            if is_sample and manifest.status != "failed":
                from batchmill.jobs.cli import sample

                sample.show(str(runner.store), manifest)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the job.", file=sys.stderr)
        raise typer.Exit(130) from None
    report.conclude(manifest, f"The results are in {out}.", lambda: (out / ERRORS).open("rb"))


@flags.with_job_options()
def submit(
    input: flags.Input,
    id: Annotated[str | None, option("NAME", "The job's id. Makes a repeat harmless.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the job has ended.")] = False,
    *,
    options: flags.LazyJobOptions,
    store: flags.Store = None,
    redis: flags.Redis = None,
) -> None:
    """Store and queue a job, and print its id."""
    job_options = options()
    client = flags.connect(store, redis)
    _interrupt_on_signals()
    job_id = client.submit(input, id=id, options=job_options)
    print(job_id, flush=True)
    if wait:
        report.follow(client, job_id)


def _say_moved(folder: Path) -> None:
    out = folder.parents[1]
    print(f"Another job's answers were in {out}. They are now in {folder}.", file=sys.stderr)


def _interrupt_on_signals() -> None:
    """Make SIGTERM raise KeyboardInterrupt, as Ctrl-C does, so that there is time to tidy up."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
