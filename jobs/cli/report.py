"""Jobs in words for a terminal: progress, summaries and lists."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import typer

from batchmill.jobs.errors import BatchmillError, Unreadable

if TYPE_CHECKING:  # every command imports this module, and these are slow to import
    from batchmill.jobs.broker.dead_letters import Rejection
    from batchmill.jobs.client import Client
    from batchmill.jobs.state.heartbeat import WorkerInfo
    from batchmill.jobs.state.manifest import HaltedModel, Manifest

_LOG_SECONDS = 10  # between progress lines, where stderr is not a terminal


def follow(client: Client, job_id: str, timeout: float | None = None) -> NoReturn:
    from batchmill.jobs.results.waiting import PROGRESS_SECONDS, wait_for_end

    period = PROGRESS_SECONDS if sys.stderr.isatty() else _LOG_SECONDS / 2
    try:
        with progress() as show:
            manifest = wait_for_end(client, job_id, timeout, _with_warnings(show), period)
    except TimeoutError as error:
        raise BatchmillError(str(error)) from None
    whereabouts = f"Fetch the files with: batchmill results {job_id} --out DIR"
    conclude(manifest, whereabouts, lambda: client.open(job_id, "errors.jsonl"))


def follow_evaluation(client: Client, run_id: str) -> None:
    from batchmill.jobs.evaluation.execution.waiting import wait_for_report

    def say(reason: str) -> None:
        print(plain(f"Waiting: {reason}"), file=sys.stderr)

    with progress() as show:
        wait_for_report(client, run_id, show, say)


def _with_warnings(show: Callable[[Manifest], None]) -> Callable[[Manifest], None]:
    """Whoever waits for a fleet does not see its logs, so each warning is printed once."""
    printed: set[str] = set()

    def report(manifest: Manifest) -> None:
        for warning in manifest.warnings:
            if warning not in printed:
                printed.add(warning)
                print(plain(f"Warning: {warning}"), file=sys.stderr)
        show(manifest)

    return report


def conclude(manifest: Manifest, whereabouts: str, open_errors: Callable[[], BinaryIO]) -> NoReturn:
    """Sum a finished job up, and exit with the status that it earned."""
    if manifest.status == "failed":
        raise BatchmillError(plain(" ".join(model.message for model in manifest.halted_models)))
    print(summary(manifest), file=sys.stderr)
    if not (manifest.request_counts.completed or manifest.halted_models):
        with suppress(BatchmillError), open_errors() as errors:
            first = json.loads(errors.readline())
            print(plain(f"Line {first['line']}: {first['error']['message']}"), file=sys.stderr)
    print(whereabouts, file=sys.stderr)
    raise typer.Exit(3 if manifest.request_counts.failed else 0)


def summary(manifest: Manifest) -> str:
    counts, usage, timing = manifest.request_counts, manifest.usage, manifest.timing
    lines = [
        f"{manifest.id}: {manifest.status}. {counts.completed:,} of {counts.total:,} lines "
        f"succeeded, {counts.failed:,} failed."
    ]
    if usage.total_tokens and timing.started_at:
        seconds = (timing.finished_at or time.time()) - timing.started_at
        thought = f" ({usage.reasoning_tokens:,} of reasoning)" if usage.reasoning_tokens else ""
        lines.append(
            f"{usage.prompt_tokens:,} prompt tokens and {usage.completion_tokens:,} completion "
            f"tokens{thought} in {seconds:,.1f} s."
        )
    earlier = manifest.origin.get("reused_from", "").replace(",", ", ")
    if earlier or manifest.reused:
        lines.append(f"{manifest.reused:,} answers were reused from {earlier or 'an earlier job'}.")
    if manifest.deduplicated:
        lines.append(f"{manifest.deduplicated:,} answers are copies for identical requests.")
    if manifest.error_counts:
        lines.append(f"Failures: {failure_counts(manifest.error_counts)}.")
    lines += [f"{_variant(model)}: {model.message}" for model in manifest.halted_models]
    lines += [f"Warning: {warning}" for warning in manifest.advice + manifest.warnings]
    if waiting := _waiting(manifest):
        lines.append(waiting)
    if manifest.seconds_left:
        lines.append(f"Time left: about {_duration(manifest.seconds_left)}.")
    return "\n".join(map(plain, lines))


def listing(jobs: Sequence[Manifest | Unreadable], rejected: Sequence[Rejection]) -> str:
    rows = [("ID", "STATUS", "CREATED", "COMPLETED", "FAILED", "TOTAL", "QUEUE", "DETAIL")]
    for job in jobs:
        if isinstance(job, Unreadable):
            rows.append((job.name, job.status, "-", "-", "-", "-", "-", job.message))
            continue
        counts = job.request_counts
        numbers = f"{counts.completed:,}", f"{counts.failed:,}", f"{counts.total:,}"
        warning = job.warnings[0] if job.warnings and not job.is_finished else None
        detail = job.waiting_reason or warning or ", ".join(job.models)
        queue = job.queue if job.priority == "normal" else f"{job.queue} ({job.priority})"
        rows.append((job.id, job.status, _when(job.timing.created_at), *numbers, queue, detail))
    for rejection in rejected:
        when = _when(rejection.received_at)
        rows.append((rejection.id or "-", "rejected", when, "-", "-", "-", "-", rejection.reason))
    return _table(rows)


def worker_listing(workers: Sequence[WorkerInfo]) -> str:
    rows = [("NAME", "QUEUE", "STATE", "MODEL", "DEVICE", "LINES", "UP", "SEEN", "JOBS")]
    warnings = []
    for worker in workers:
        state = "busy" if worker.shards else "idle"
        model, device = worker.model or "-", worker.device or "-"
        up = _duration(worker.seen_at - worker.started_at)
        seen = f"{max(time.time() - worker.seen_at, 0):.0f} s ago"
        lines, jobs = f"{worker.lines:,}", ", ".join(worker.jobs) or "-"
        rows.append((worker.name, worker.queue, state, model, device, lines, up, seen, jobs))
        warnings += [plain(f"Warning: {worker.name}: {warning}") for warning in worker.warnings]
    return "\n".join([_table(rows), *warnings])


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return "\n".join(plain("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows)


@contextmanager
def progress() -> Iterator[Callable[[Manifest], None]]:
    """A bar on a terminal, and a line now and then anywhere else."""
    meter = _Meter()
    if not sys.stderr.isatty():
        yield meter.log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    # The text wraps, or a narrow terminal would cut off a reason's advice.
    text = TextColumn("{task.description}", markup=False, table_column=Column())
    columns = BarColumn(20), text
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("Reading the input", total=None)

        def show(manifest: Manifest) -> None:
            counts = manifest.request_counts
            done, text = counts.completed + counts.failed, meter.describe(manifest)
            bar.update(task, total=counts.total, completed=done, description=text, refresh=True)

        yield show


class _Meter:
    """Speeds count from a job's first report, so a resumed job gets no credit for earlier work."""

    def __init__(self) -> None:
        self._first: tuple[float, Manifest] | None = None
        self._logged: tuple[float, str | None] | None = None

    def describe(self, manifest: Manifest) -> str:
        counts = manifest.request_counts
        done = counts.completed + counts.failed
        text = f"{done:,}/{counts.total:,} lines, {counts.failed:,} failed"
        if not (self._first and self._first[1].id == manifest.id and manifest.timing.started_at):
            self._first = time.monotonic(), manifest
        since, first = self._first
        only_reads = not manifest.usage.completion_tokens  # as embeddings and scores do
        tokens = _computed_tokens(manifest, only_reads) - _computed_tokens(first, only_reads)
        if tokens > 0:
            speed = tokens / (time.monotonic() - since)
            text += f", {speed:,.0f} {'prompt ' * only_reads}tokens/s"
        if manifest.seconds_left:
            text += f", {_duration(manifest.seconds_left)} left"
        return plain(f"{text}. {_waiting(manifest) or ''}".rstrip())

    def log(self, manifest: Manifest) -> None:
        text, now = self.describe(manifest), time.monotonic()
        logged_at, reason = self._logged or (now - _LOG_SECONDS + 3, None)
        self._logged = logged_at, reason
        if now - logged_at >= _LOG_SECONDS or manifest.waiting_reason not in (None, reason):
            self._logged = now, manifest.waiting_reason
            print(text, file=sys.stderr)


def _computed_tokens(manifest: Manifest, of_prompts: bool) -> int:
    usage = manifest.usage
    if of_prompts:
        return usage.prompt_tokens - usage.copied_prompt_tokens
    return usage.completion_tokens - usage.copied_completion_tokens


def failure_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {code}" for code, count in counts.items())


def _variant(halted: HaltedModel) -> str:
    from batchmill.jobs.options import cache_in_words

    facts = halted.base, halted.revision, halted.quantize, halted.dtype
    settings = ", ".join(filter(None, (*facts, cache_in_words(halted.kv_dtype))))
    return f"{halted.model} ({settings})" if settings else halted.model


def _waiting(manifest: Manifest) -> str | None:
    return manifest.waiting_reason and f"Waiting: {manifest.waiting_reason}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _when(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S}"


def plain(text: str) -> str:
    """Blank out control characters, since text from jobs must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_lines(lines: Iterable[str]) -> None:
    print(*map(plain, lines), sep="\n")
