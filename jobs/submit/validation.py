"""Checking an input without running it. What needs a tokenizer is done in a worker's process."""

import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Annotated

import orjson
from pydantic import BaseModel, Field, PlainSerializer

from batchmill.jobs import launch
from batchmill.jobs.cell_counts import CellCounts, absent_columns_warnings, empty_cells_advice
from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.inputs import BadLine, GoodLine, InputFile
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import LOAD_FAILURES
from batchmill.jobs.submit.intake import read_input

MAX_LISTED = 1000


class ModelTotals(BaseModel):
    model: str
    lines: int = 0  # those that would run
    prompt_tokens: int = 0
    distinct_prompt_tokens: int = 0  # counting each shared prefix once
    longest_prompt: int = 0
    max_completion_tokens: int = 0
    warnings: list[str] = Field([], exclude_if=lambda warnings: not warnings)


class ValidationReport(BaseModel):
    total: int = 0
    failed: int = 0
    error_counts: Counter[str] = Counter()
    errors: list[Annotated[BadLine, PlainSerializer(BadLine._asdict)]] = []  # the first MAX_LISTED
    models: list[ModelTotals] = []
    empty_cells: dict[str, int] = Field({}, exclude_if=lambda cells: not cells)
    warnings: list[str] = Field([], exclude_if=lambda warnings: not warnings)

    def add(self, bad: BadLine) -> None:
        self.failed += 1
        self.error_counts[bad.code] += 1
        if len(self.errors) < MAX_LISTED:
            self.errors.append(bad)

    def absorb(self, other: "ValidationReport") -> None:
        self.failed += other.failed
        self.error_counts.update(other.error_counts)
        self.errors = sorted(self.errors + other.errors, key=lambda error: error.line)[:MAX_LISTED]
        self.models += other.models

    @property
    def no_model_loads(self) -> bool:
        return not self.models and not LOAD_FAILURES.isdisjoint(self.error_counts)


def validate(files: Sequence[InputFile], options: JobOptions) -> ValidationReport:
    """Find every line that would fail before it reached the engine, and count the others."""
    report, cells = ValidationReport(), CellCounts()
    loading = options.model_dump_json(include={"base", "quantize"})
    command = [*launch.VALIDATOR, (options.date or date.today()).isoformat(), loading]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tokenizer:
        assert tokenizer.stdin is not None
        try:
            with suppress(BrokenPipeError):  # it has given up, and its reply says why
                for line in read_input(files, options, counts=cells):
                    report.total += 1
                    if isinstance(line, BadLine):
                        report.add(line)
                    else:
                        tokenizer.stdin.write(b"%b\t%b\n" % (orjson.dumps(line[:5]), line.body))
            reply, _ = tokenizer.communicate()
        finally:
            tokenizer.kill()
            with suppress(BrokenPipeError):  # or unsent lines would hide the real error
                tokenizer.stdin.close()
    if tokenizer.returncode:
        raise BatchmillError(reply.decode() or "The process that counts tokens ended early.")
    report.absorb(ValidationReport.model_validate_json(reply))
    report.empty_cells = dict(cells.empty)
    report.warnings = empty_cells_advice(cells.empty) + absent_columns_warnings(cells.absent)
    return report


def unpack(row: bytes) -> GoodLine:
    """Read a row that `validate` wrote to the tokenizer's process."""
    head, _, body = row.partition(b"\t")
    line, source, custom_id, url, model = orjson.loads(head)
    return GoodLine(line, source, custom_id, url, model, body, b"")
