"""The commands that look at a job, or change it."""

import json
import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from batchmill.jobs.cli import flags, report, tables
from batchmill.jobs.cli.flags import option
from batchmill.jobs.errors import Unreadable, UsageError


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
    statuses = {name.strip() for names in status or () for name in names.split(",")}
    labels = flags.metadata_of(metadata)
    if len(labels) < len(set(metadata or ())):
        raise UsageError("--metadata gives one key two values, but a job must have every label.")
    matching = client.jobs(after, status=statuses - {"rejected"}, metadata=labels)
    found = matching if is_filtered else client.listing(after)
    jobs = [] if statuses == {"rejected"} else list(islice(found, limit))
    has_rejected = not (after or labels) and (not statuses or "rejected" in statuses)
    rejected = list(islice(client.rejections(), limit)) if has_rejected else []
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
    out: Annotated[str, option("DIR", "A folder or s3://bucket/prefix for the result files.")],
    partial: Annotated[bool, typer.Option("--partial", help="What is done so far.")] = False,
    format: tables.Format = "jsonl",
    row_per_choice: tables.RowPerChoice = False,
    store: flags.Store = None,
) -> None:
    """Fetch a job's output.jsonl, errors.jsonl and manifest.json, and its table if asked."""
    from batchmill.jobs.results.uploads import upload_results
    from batchmill.jobs.store import open_store

    tables.check(format, row_per_choice)
    client = flags.connect(store)
    bucket = open_store(out) if out.startswith("s3://") else None
    with TemporaryDirectory(prefix="batchmill-") if bucket else nullcontext(out) as folder:
        manifest = client.download(id, folder, partial=partial)
        for warning in manifest.warnings if partial else ():
            print(report.plain(f"Warning: {warning}"), file=sys.stderr)
        tables.write(client.store, id, Path(folder), format, row_per_choice, partial)
        if bucket:
            upload_results(Path(folder), manifest, bucket)
    counts = manifest.request_counts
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
