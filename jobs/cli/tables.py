"""`--format` and `--row-per-choice`, which `run` and `results` share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from batchmill.jobs.cli import report
from batchmill.jobs.errors import UsageError

if TYPE_CHECKING:
    from batchmill.jobs.store import Store

Format = Annotated[
    Literal["jsonl", "parquet", "csv"],
    typer.Option(help="Also write a table, as results.parquet or results.csv."),
]
RowPerChoice = Annotated[
    bool, typer.Option("--row-per-choice", help="Give each choice its own row of the table.")
]


def check(format: Format, row_per_choice: bool) -> None:
    if row_per_choice and format == "jsonl":
        raise UsageError("--row-per-choice needs --format parquet or --format csv.")


def write(
    store: "Store", id: str, folder: Path, format: Format, row_per_choice: bool, partial: bool
) -> None:
    """Add the table to the three files in `folder`, if one was asked for."""
    if format != "jsonl":
        from batchmill.jobs.tables.writing import write_table  # pyarrow is slow to import

        options = {"partial": partial, "row_per_choice": row_per_choice}
        for warning in write_table(store, id, folder, format, **options):
            print(report.plain(f"Warning: {warning}"), file=sys.stderr)
