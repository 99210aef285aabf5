"""The worker's half of `batchmill validate`: lines on stdin, a report on stdout, no weights."""

import signal
import sqlite3
import sys
from array import array
from collections.abc import Iterable
from contextlib import closing
from datetime import date
from functools import lru_cache
from typing import Any

from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.inputs import BadLine, GoodLine
from batchmill.jobs.options import JobOptions
from batchmill.jobs.submit.validation import ModelTotals, ValidationReport, unpack
from batchmill.worker import sources
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.frontend import Frontend
from batchmill.worker.frontend.endpoints.base import Prepared
from batchmill.worker.models.config import read_config

_ID_BYTES = array("I").itemsize


@lru_cache(maxsize=16)
def _frontend(name: str, base: str | None, quantize: str | None) -> Frontend | ModelError:
    try:
        folder = sources.preview(name, base)
        config = read_config(folder)
        if quantize and config.quantization:
            raise ModelError("This checkpoint is quantized already. Leave out --quantize.")
        return Frontend(folder, config)
    except ModelError as error:
        return error


def _prepare(line: GoodLine, today: date, options: JobOptions) -> tuple[Prepared[Any], str | None]:
    frontend = _frontend(line.model, options.base, options.quantize)
    if isinstance(frontend, ModelError):
        raise RequestFailed(frontend.code, str(frontend), "model")
    prepared = frontend.prepare(parse_request(line.url, line.body), 0, today)
    frontend.try_grammars(prepared)
    return prepared, frontend.notice(prepared.request)


def count_tokens(lines: Iterable[GoodLine], today: date, options: JobOptions) -> ValidationReport:
    report = ValidationReport()
    totals: dict[str, ModelTotals] = {}
    # A nameless database is a temporary file, and sorts more prompts than memory would hold.
    with closing(sqlite3.connect("")) as prompts:
        prompts.execute("CREATE TABLE prompts (model TEXT, tokens BLOB)")
        for line in lines:
            try:
                prepared, notice = _prepare(line, today, options)
            except RequestFailed as failure:
                report.add(BadLine(*line[:3], failure.code, failure.message, failure.param))
                continue
            model = totals.get(line.model) or ModelTotals(model=line.model)
            totals[line.model] = model
            model.lines += 1
            if notice and notice not in model.warnings:
                model.warnings.append(notice)
            model.max_completion_tokens += sum(each.max_tokens for each in prepared.engine_requests)
            for prompt in prepared.prompts:
                model.prompt_tokens += len(prompt.tokens)
                model.longest_prompt = max(model.longest_prompt, len(prompt.tokens))
                packed = array("I", prompt.tokens).tobytes()
                prompts.execute("INSERT INTO prompts VALUES (?, ?)", (line.model, packed))

        # In sorted order, what a prompt shares with any before it, it shares with the last.
        previous = ("", b"")
        for name, packed in prompts.execute("SELECT * FROM prompts ORDER BY model, tokens"):
            shared = _common_bytes(previous[1], packed) if name == previous[0] else 0
            totals[name].distinct_prompt_tokens += len(packed) // _ID_BYTES - shared // _ID_BYTES
            previous = name, packed
    report.models = list(totals.values())
    return report


def _common_bytes(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return size - (difference.bit_length() + 7) // 8


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    today, options = date.fromisoformat(sys.argv[1]), JobOptions.model_validate_json(sys.argv[2])
    try:
        report = count_tokens(map(unpack, sys.stdin.buffer), today, options)
    except (ModelUnavailable, sqlite3.OperationalError) as error:
        sys.stdout.buffer.write(f"The check could not finish: {error}".encode(errors="replace"))
        sys.exit(1)
    sys.stdout.buffer.write(report.model_dump_json().encode())


if __name__ == "__main__":
    main()
