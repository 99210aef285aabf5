"""The command that checks an input and runs nothing."""

from typing import TYPE_CHECKING

import typer

from batchmill.jobs.cli import flags
from batchmill.jobs.cli.report import failure_counts, plain

if TYPE_CHECKING:
    from batchmill.jobs.inputs import BadLine
    from batchmill.jobs.submit.validation import ModelTotals, ValidationReport

_MAX_PRINTED = 50


@flags.with_job_options()
def validate(
    input: flags.Input, options: flags.LazyJobOptions, as_json: flags.AsJson = False
) -> None:
    """Find the lines that would fail, and count tokens. Needs no weights."""
    from batchmill.jobs.submit import validation
    from batchmill.jobs.submit.sources import input_files

    job_options = options()
    report = validation.validate(input_files(input), job_options)
    print(report.model_dump_json(indent=2, ensure_ascii=True) if as_json else _in_words(report))
    raise typer.Exit(1 if report.no_model_loads else 3 if report.failed else 0)


def _in_words(report: "ValidationReport") -> str:
    lines = [_finding(error) for error in report.errors[:_MAX_PRINTED]]
    if report.failed > _MAX_PRINTED:
        lines.append(f"and {report.failed - _MAX_PRINTED:,} more.")
    counts = failure_counts(report.error_counts)
    failures = f"; {report.failed:,} would fail: {counts}" if report.failed else ""
    lines.append(f"{report.total - report.failed:,} of {report.total:,} lines are good{failures}.")
    lines += [f"Warning: {warning}" for warning in report.warnings]
    for totals in report.models:
        lines += _totals(totals)
    return "\n".join(map(plain, lines))


def _finding(error: "BadLine") -> str:
    source = "{file}, row {row}".format(**error.source) if error.source else None
    details = "; ".join(filter(None, [source, error.custom_id and error.custom_id[:64]]))
    place = f"line {error.line} ({details})" if details else f"line {error.line}"
    return f"{place}: {error.code}: {error.message}"


def _totals(totals: "ModelTotals") -> list[str]:
    shared = 1 - totals.distinct_prompt_tokens / totals.prompt_tokens
    return [
        f"{totals.model}: {totals.lines:,} lines",
        f"  prompt tokens:      {totals.prompt_tokens:,} (longest {totals.longest_prompt:,})",
        f"  distinct:           {totals.distinct_prompt_tokens:,} ({shared:.0%} shared)",
        f"  completion tokens:  at most {totals.max_completion_tokens:,}",
        *(f"  Warning: {warning}" for warning in totals.warnings),
    ]
