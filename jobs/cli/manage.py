"""The commands that look at a job, or change it."""

import json
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer

from batchmill.jobs.cli import flags, report
from batchmill.jobs.cli.flags import option
from batchmill.jobs.errors import BatchmillError, Unreadable

ResultFormat = Literal["jsonl", "csv"]


def status(id: flags.JobId, as_json: flags.AsJson = False, store: flags.Store = None) -> None:
    """Show how far a job has come."""
    manifest = flags.connect(store).status(id)
    print(manifest.model_dump_json(indent=2) if as_json else report.summary(manifest))


def list_jobs(
    limit: Annotated[int, option("N", "How many to show.", min=1)] = 50,
    after: Annotated[str | None, option("ID", "Start beyond this job.")] = None,
    status: Annotated[
        list[str] | None, option("NAME,…", "Only jobs with such a status, or `unfinished` ones.")
    ] = None,
    metadata: Annotated[list[str] | None, option("KEY=VALUE", "Only jobs with this label.")] = None,
    as_json: flags.AsJson = False,
    store: flags.Store = None,
) -> None:
    """List jobs, newest first, and the inbox messages that were set aside."""
    client, is_filtered = flags.connect(store), bool(status or metadata)
    statuses = [name.strip() for names in status or () for name in names.split(",")]
    matching = client.jobs(after, status=statuses, metadata=flags.metadata_of(metadata))
    jobs = list(islice(matching if is_filtered else client.listing(after), limit))
    rejected = [] if after or is_filtered else list(islice(client.rejections(), limit))
    if as_json:
        rows = [
            {"id": job.name, "status": job.status, "reason": job.message}
            if isinstance(job, Unreadable)
            else job.model_dump(mode="json")
            for job in jobs
        ]
        rows += [entry.model_dump(mode="json") | {"status": "rejected"} for entry in rejected]
        print(json.dumps(rows, indent=2))
    elif jobs or rejected:
        print(report.listing(jobs, rejected))
    else:
        print("No job matches." if is_filtered else "There are no jobs.", file=sys.stderr)


def wait(
    id: flags.JobId,
    timeout: Annotated[float | None, option("SECONDS", "Give up, with status 1.", min=0)] = None,
    store: flags.Store = None,
) -> None:
    """Wait until a job has ended, and show its progress."""
    report.follow(flags.connect(store), id, timeout)


def results(
    id: flags.JobId,
    out: flags.Out,
    partial: Annotated[bool, typer.Option("--partial", help="What is done so far.")] = False,
    format: Annotated[ResultFormat, typer.Option(help="csv also writes results.csv.")] = "jsonl",
    store: flags.Store = None,
) -> None:
    """Fetch a job's output.jsonl, errors.jsonl and manifest.json."""
    manifest = flags.connect(store).download(id, out, partial=partial)
    counts = manifest.request_counts
    for warning in manifest.warnings if partial else ():
        print(report.plain(f"Warning: {warning}"), file=sys.stderr)
    if format == "csv":
        _write_table(out)
    done = counts.completed + counts.failed
    print(f"{out} holds {done:,} of {counts.total:,} lines.", file=sys.stderr)


def cancel(id: flags.JobId, store: flags.Store = None) -> None:
    """Stop a job. Finished lines are kept, and the others get a failure record."""
    manifest = flags.connect(store).cancel(id)
    reason = f". {manifest.waiting_reason}" if manifest.waiting_reason else ""
    print(report.plain(f"{id}: {manifest.status}{reason}"), file=sys.stderr)


def retry(id: flags.JobId, store: flags.Store = None, redis: flags.Redis = None) -> None:
    """Run a job's retryable failures again, as a new job, and print its id."""
    print(flags.connect(store, redis).retry(id))


def delete(id: flags.JobId, store: flags.Store = None) -> None:
    """Remove a job, with its input and its results."""
    flags.connect(store).delete(id)


def _write_table(folder: Path) -> None:
    from batchmill.jobs.results.export import write_csv
    from batchmill.jobs.state.job import ERRORS, OUTPUT

    path = folder / "results.csv"
    try:
        with (
            (folder / OUTPUT).open("rb") as answers,
            (folder / ERRORS).open("rb") as failures,
            path.open("w", encoding="utf-8", newline="") as table,
        ):
            write_csv(answers, failures, table)
    except OSError as error:
        raise BatchmillError(f"Cannot write {path}: {error.strerror}.") from None
