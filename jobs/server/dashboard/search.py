"""Searches a job's records. Each search stops after a while, and says where to go on."""

import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

import orjson

from batchmill.jobs.client import Client
from batchmill.jobs.endpoints import outline_answer
from batchmill.jobs.server.dashboard import reading
from batchmill.jobs.server.dashboard.line_lists import LineLists
from batchmill.jobs.state.job import ERRORS, Job, job_key
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store

PAGE_RECORDS = 25
_PAGE_BYTES = 32 << 20
_PAGE_MATCHES = 100
_SEARCH_SECONDS = 2.0
_LISTS_AT_ONCE = 4


class Filter(NamedTuple):
    """Which records to show. An empty field lets all through."""

    code: str = ""
    finish_reason: str = ""  # of any choice
    custom_id: str = ""

    def query(self) -> dict[str, str]:
        return {name: value for name, value in self._asdict().items() if value}

    def rules_out(self, job: Manifest) -> bool:
        """Whether the job's counts show that nothing matches."""
        counted = (self.code, job.error_counts), (self.finish_reason, job.finish_reasons)
        return any(value and value not in counts for value, counts in counted)

    def hint(self, job: Manifest) -> bytes:
        """Bytes that every match holds, so that few records need to be parsed."""
        if self.finish_reason and "/v1/responses" in job.endpoints:
            return b""  # a response has a status in place of a finish reason
        name, value = next(iter(self.query().items()), ("", ""))
        return (
            b'"%b":%b' % (name.encode(), orjson.dumps(value)) if name and value.isascii() else b""
        )

    def admits(self, text: bytes, where: str) -> bool:
        head = reading.head_of(text, where)
        code = head["error"]["code"] if head["error"] else ""
        if self.code not in ("", code) or self.custom_id not in ("", head["custom_id"]):
            return False
        if not self.finish_reason or code:
            return not self.finish_reason
        try:
            endpoint, answer = outline_answer(text)
            return self.finish_reason in endpoint.count(answer).finish_reasons
        except (ValueError, KeyError):
            raise reading.damaged(where) from None


class Page(NamedTuple):
    texts: list[bytes]  # in input order
    resume_at: int | None = None  # where the next page in the same direction starts
    is_cut_short: bool = False  # the time ran out before the page was full


class Found(NamedTuple):
    """The lines that have a custom_id."""

    lines: list[int]
    resume_at: int | None  # None if the search reached the job's end
    is_whole: bool  # False if the ids of some lines are not listed


def page(
    client: Client, job: Manifest, name: str, wanted: Filter, line: int, backwards: bool
) -> Page:
    """A page of one file's matching records: those from `line` on, or else those up to it."""
    if wanted.rules_out(job):
        return Page([])
    found: list[bytes] = []
    where, hint, size = job_key(job.id, name), wanted.hint(job), 0
    deadline = resume_at = None
    is_full = False
    with closing(reading.texts(client, job, name, line, backwards)) as texts:
        for text in texts:
            is_wanted = hint in text and wanted.admits(text, where)
            # The clock starts at the first record, so that every page gets further.
            if (deadline and time.monotonic() > deadline) or (is_wanted and is_full):
                resume_at = reading.head_of(text, where)["line"]
                break
            if is_wanted:
                found.append(text)
                size += len(text)
                is_full = len(found) == PAGE_RECORDS or size > _PAGE_BYTES
            deadline = deadline or time.monotonic() + _SEARCH_SECONDS
    is_cut_short = resume_at is not None and not is_full
    return Page(found[::-1] if backwards else found, resume_at, is_cut_short)


def find(store: Store, job: Job, custom_id: str, line: int) -> Found:
    """Look for a custom_id from `line` on. Blanks that were pasted with it do no harm."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    lists, lines, is_whole = LineLists(store, job), list[int](), True
    search = partial(lists.matches, custom_ids={custom_id, custom_id.strip()})
    sections = range(lists.section_of(line), len(job.sections))
    while some := sections[:_LISTS_AT_ONCE]:
        sections = sections[len(some) :]
        for matches in store.map(search, some):
            lines += [number for number in matches.lines if number >= line]
            is_whole &= matches.is_whole
        if len(lines) > _PAGE_MATCHES:
            return Found(lines[:_PAGE_MATCHES], lines[_PAGE_MATCHES], is_whole)
        if sections and matches.last_line >= line and time.monotonic() > deadline:
            return Found(lines, matches.last_line + 1, is_whole)
    return Found(lines, None, is_whole)


def examples(client: Client, job: Manifest, counts: Mapping[str, int]) -> list[bytes]:
    """The first so many failures of each code, or as many as a short search finds."""
    found, wanted, deadline = [], dict(counts), None
    with closing(reading.texts(client, job, ERRORS)) as texts:
        while any(wanted.values()) and (text := next(texts, None)):
            error = reading.head_of(text, job_key(job.id, ERRORS))["error"]
            if error and wanted.get(error["code"]):
                wanted[error["code"]] -= 1
                found.append(text)
            deadline = deadline or time.monotonic() + _SEARCH_SECONDS
            if time.monotonic() > deadline:
                break
    return found
