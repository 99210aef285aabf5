"""A record beside the prompt that it answers, as text for a page."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import orjson

from batchmill.jobs.endpoints import ENDPOINTS, endpoint_of
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.errors import Damaged, UnknownFormat
from batchmill.jobs.records import AnswerUsage, Line, Record
from batchmill.jobs.state import catalog, shard_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store

_SHOWN_CHARACTERS = 4000
_SHOWN_PASSAGES = 12
_READS_AT_ONCE = 8
_RETRIES_FOLLOWED = 3


class Passage(NamedTuple):
    label: str
    text: str
    omitted: int  # characters beyond `text`
    reasoning: "Passage | None" = None

    @classmethod
    def of(cls, part: TextPart) -> "Passage":
        calls = (orjson.dumps(call).decode() for call in part.tool_calls)
        text = "\n".join(filter(None, [part.text, *calls]))
        omitted = max(len(text) - _SHOWN_CHARACTERS, 0)
        reasoning = cls.of(TextPart("reasoning", part.reasoning)) if part.reasoning else None
        return cls(part.label, text[:_SHOWN_CHARACTERS], omitted, reasoning)


class Exchange(NamedTuple):
    record: Record
    prompt: list[Passage]  # none for a line that was refused at intake: its text is not kept
    answers: list[Passage]  # labelled with their finish reasons
    usage: AnswerUsage | None


def exchanges(store: Store, job: Job, records: Collection[Record]) -> dict[int, Exchange]:
    """Each record with its prompt, by line number."""
    prompts = _prompts(store, job, {record["line"] for record in records})
    return {record["line"]: _exchange(record, prompts) for record in records}


def _exchange(record: Record, prompts: dict[int, list[Passage]]) -> Exchange:
    answers, usage = [], None
    if record["response"] and not record["error"]:
        body = record["response"]["body"]
        with suppress(ValueError):  # a later release may have more endpoints
            endpoint = endpoint_of(body.get("id", ""))
            answers = list(map(Passage.of, endpoint.answer_parts(body)))
            usage = endpoint.count(body)
    return Exchange(record, _abridged(prompts.get(record["line"], [])), _abridged(answers), usage)


def _prompts(store: Store, job: Job, lines: set[int]) -> dict[int, list[Passage]]:
    """A retry holds only the requests that it ran again. The others are with its original."""
    found = _search(store, job, lines)
    for _ in range(_RETRIES_FOLLOWED):
        try:
            original = catalog.find(store, job.origin.get("retry_of", ""))
        except UnknownFormat:
            break
        if len(found) == len(lines) or not original or job.digest != f"retry of {original.token}":
            break
        job = original
        found |= _search(store, job, lines - found.keys())
    return found


def _search(store: Store, job: Job, lines: set[int]) -> dict[int, list[Passage]]:
    """Shards are sorted by prompt, so a line may be in any shard of its section."""
    spans = [shards for _, shards in shard_files.sections(job)]
    ends = list(accumulate(shard_files.line_count(job, *section) for section in enumerate(spans)))
    found: dict[int, list[Passage]] = {}
    wanted, index = set(lines), len(spans)
    while wanted and index > 0:
        # Blank lines take a number but no room, so a line is in this section or an earlier one.
        index = min(bisect_left(ends, max(wanted)), index - 1)
        lowest = max(wanted) + 1
        for start in range(0, len(spans[index]), _READS_AT_ONCE):
            some = spans[index][start : start + _READS_AT_ONCE]
            for shard in store.map(partial(_lines_of, store, job), some):
                for line in shard:
                    lowest = min(lowest, line.number)
                    if line.number in wanted:
                        found[line.number] = _passages(line)
            if wanted <= found.keys():
                break
        wanted = {line for line in wanted - found.keys() if line < lowest}
    return found


def _lines_of(store: Store, job: Job, shard: int) -> Iterable[Line]:
    try:
        return shard_files.read_shard(store, job, shard)
    except Damaged:  # its records can be shown all the same
        return ()


def _passages(line: Line) -> list[Passage]:
    endpoint = ENDPOINTS.get(line.url)
    return list(map(Passage.of, endpoint.prompt_parts(orjson.loads(line.body)))) if endpoint else []


def _abridged(passages: list[Passage]) -> list[Passage]:
    if len(passages) <= _SHOWN_PASSAGES:
        return passages
    gap = Passage("…", f"{len(passages) - _SHOWN_PASSAGES + 1:,} more are not shown", 0)
    return [passages[0], gap, *passages[2 - _SHOWN_PASSAGES :]]
