"""Checking an input without running it. What needs a tokenizer is done in a worker's process."""

import subprocess
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import Annotated

import orjson
from pydantic import BaseModel, PlainSerializer

from batchmill.jobs import launch
from batchmill.jobs.errors import BatchmillError, InputRefused
from batchmill.jobs.inputs import BadLine, GoodLine, InputError
from batchmill.jobs.records import LOAD_FAILURES
from batchmill.jobs.submit.duplicates import SeenIds

MAX_LISTED = 1000


class ModelTotals(BaseModel):
    model: str
    lines: int = 0  # those that would run
    prompt_tokens: int = 0
    distinct_prompt_tokens: int = 0  # counting each shared prefix once
    longest_prompt: int = 0
    max_completion_tokens: int = 0


class Report(BaseModel):
    total: int = 0
    failed: int = 0
    error_counts: dict[str, int] = {}
    errors: list[Annotated[BadLine, PlainSerializer(BadLine._asdict)]] = []  # the first MAX_LISTED
    models: list[ModelTotals] = []

    def add(self, bad: BadLine) -> None:
        self.failed += 1
        self.error_counts[bad.code] = self.error_counts.get(bad.code, 0) + 1
        if len(self.errors) < MAX_LISTED:
            self.errors.append(bad)

    def absorb(self, other: "Report") -> None:
        self.failed += other.failed
        for code, lines in other.error_counts.items():
            self.error_counts[code] = self.error_counts.get(code, 0) + lines
        self.errors = sorted(self.errors + other.errors, key=lambda error: error.line)[:MAX_LISTED]
        self.models += other.models

    @property
    def no_model_loads(self) -> bool:
        return not self.models and not LOAD_FAILURES.isdisjoint(self.error_counts)


def validate(lines: Iterable[GoodLine | BadLine], today: date) -> Report:
    """Find every line that would fail before it reached the engine, and count the others."""
    report, seen = Report(), SeenIds()
    command = [*launch.VALIDATOR, today.isoformat()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as snapshot:
        assert snapshot.stdin is not None
        try:
            with suppress(BrokenPipeError):  # it has given up, and its reply says why
                for line in lines:
                    report.total += 1
                    if isinstance(line := _unless_repeated(line, seen), BadLine):
                        report.add(line)
                    else:
                        snapshot.stdin.write(_pack(line))
            reply, _ = snapshot.communicate()
        except InputError as error:
            raise InputRefused(str(error)) from None
        finally:
            snapshot.kill()
            with suppress(BrokenPipeError):  # or unsent lines would hide the real error
                snapshot.stdin.close()
    if snapshot.returncode:
        raise BatchmillError(reply.decode() or "The process that counts tokens ended early.")
    if not report.total:
        raise InputRefused("The input is empty: it holds no requests.")
    report.absorb(Report.model_validate_json(reply))
    return report


def _unless_repeated(line: GoodLine | BadLine, seen: SeenIds) -> GoodLine | BadLine:
    if isinstance(line, BadLine):
        return line
    if (first := seen.first_line(line.custom_id, line.line)) == line.line:
        return line
    reason = f"Line {first} has this custom_id already: give each line its own."
    return BadLine(*line[:3], "duplicate_custom_id", reason, "custom_id")


def _pack(line: GoodLine) -> bytes:
    return b"%b\t%b\n" % (orjson.dumps(line[:5]), line.body)


def unpack(row: bytes) -> GoodLine:
    head, _, body = row.partition(b"\t")
    line, source, custom_id, url, model = orjson.loads(head)
    return GoodLine(line, source, custom_id, url, model, body, b"")
