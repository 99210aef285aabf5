"""Shows an evaluation's report in a terminal, and copies it to `--out`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchmill.jobs.evaluation.reports.runs import Run

EXIT_STATUS = {"pass": 0, "inconclusive": 3, "failed": 1, "regressed": 4}  # the worst comes last


def say_where(run: "Run", out: Path | None) -> None:
    """Copy the report to `out`, if that is given, and name its page."""
    from batchmill.jobs.evaluation.reports.runs import PAGE

    for folder in run.move_other_report(out) if out else ():
        print(f"Another report was in {out}. It is now in {folder}.", file=sys.stderr)
    shown = run.copied_to(out) if out else run
    sys.stdout.flush()
    print(f"The report is at {shown.store.address}/{shown.folder}{PAGE}", file=sys.stderr)
