"""The command that removes what is old."""

import sys
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated

import typer

from batchmill.jobs import durations
from batchmill.jobs.cli import flags
from batchmill.jobs.errors import BatchmillError, UsageError

_TROUBLES_SHOWN = 20


def prune(
    older_than: Annotated[str, flags.option("AGE", "The time since its end, such as 30d or 12h.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    store: flags.Store = None,
) -> None:
    """Remove old jobs, evaluation reports and uploads, unless something still needs them."""
    from batchmill.jobs.retention import removal
    from batchmill.jobs.retention.pruning import Pruning

    try:
        age = durations.age(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}.") from None
    opened = flags.connect(store).store
    pruning = Pruning(opened, age, dry_run)
    if not dry_run:
        pruning.troubles += removal.finish_all(opened)
    removed: Counter[str] = Counter()
    for old in pruning:
        if old.kept_because:
            print(f"Keeping the {old.kind} {old.id}: {old.kept_because}.", file=sys.stderr)
        else:
            removed[old.kind] += 1
            print(f"{old.kind:6}  {datetime.fromtimestamp(old.ended_at, UTC):%Y-%m-%d}  {old.id}")
    jobs, reports, uploads = (_counted(removed[kind], kind) for kind in ("job", "report", "upload"))
    verb = "Would remove" if dry_run else "Removed"
    print(f"{verb} {jobs}, {reports} and {uploads}.", file=sys.stderr)
    if pruning.troubles:
        raise BatchmillError("\n".join(pruning.troubles[:_TROUBLES_SHOWN]))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
