"""A line on its way: the request as a shard keeps it, and the record that it ends as."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import orjson

RETRYABLE = frozenset(
    {
        "out_of_memory",
        "engine_crashed",
        "request_timeout",
        "batch_cancelled",
        "batch_expired",
        "batch_aborted",
    }
)
ENGINE_FAULTS = frozenset(
    {"non_finite_logits", "out_of_memory", "engine_crashed", "request_timeout"}
)
LOAD_FAILURES = frozenset({"model_not_found", "model_load_failed"})


class RecordError(TypedDict):
    code: str
    message: str
    param: str | None
    retryable: bool


class RecordResponse(TypedDict):
    status_code: int
    request_id: str
    body: dict[str, Any]


class Record(TypedDict):
    """A line of output.jsonl or errors.jsonl."""

    id: str
    custom_id: str | None
    line: int
    source: NotRequired[dict[str, Any]]
    error: RecordError | None
    response: RecordResponse | None


class Problem(NamedTuple):
    code: str
    message: str
    param: str | None = None


class Line(NamedTuple):
    """A line of the input. One that intake refused has no url or body."""

    number: int
    custom_id: str | None
    source: Mapping[str, Any] | None
    url: str = ""
    body: bytes = b""

    def seed(self, job_seed: int) -> int:
        """Part of the store's format: a change would change answers."""
        digest = hashlib.sha256(f"{job_seed}:{self.custom_id}".encode()).digest()
        return int.from_bytes(digest[:8], "big") >> 1


class Recorded(NamedTuple):
    """A record in its final bytes, with what is needed to put it in its place."""

    number: int
    failed: bool
    text: bytes  # ends in a newline


def pack_lines(lines: Iterable[Line]) -> bytes:
    return b"".join(b"%b\t%b\n" % (orjson.dumps(line[:4]), line.body) for line in lines)


def unpack_lines(shard: bytes) -> Iterator[Line]:
    for row in shard.split(b"\n")[:-1]:
        head, _, body = row.partition(b"\t")
        number, custom_id, source, url = orjson.loads(head)
        yield Line(number, custom_id, source, url, body)


def pack_records(records: Iterable[Recorded]) -> bytes:
    return b"".join(b"%d\t%d\t%b" % record for record in records)


def unpack_records(checkpoint: bytes) -> Iterator[Recorded]:
    for row in checkpoint.splitlines(keepends=True):
        number, failed, text = row.split(b"\t", 2)
        yield Recorded(int(number), failed == b"1", text)


def encodable(message: str) -> str:
    """A message may quote half a surrogate pair, which UTF-8 cannot hold."""
    return message.encode(errors="replace").decode()


def request_id(job_token: str, line: Line) -> str:
    return f"req_{job_token}{line.number:010d}"


def result(job_token: str, line: Line, body: dict[str, Any]) -> Recorded:
    return _record(job_token, line, None, (200, body))


def failure(job_token: str, line: Line, problem: Problem, *, ran: bool = False) -> Recorded:
    code, message, param = problem
    message = encodable(message)
    error = RecordError(code=code, message=message, param=param, retryable=code in RETRYABLE)
    status, kind = (
        (500, "server_error") if code in ENGINE_FAULTS else (400, "invalid_request_error")
    )
    body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return _record(job_token, line, error, (status, body) if ran else None)


def _record(
    job_token: str,
    line: Line,
    error: RecordError | None,
    response: tuple[int, dict[str, Any]] | None,
) -> Recorded:
    name = request_id(job_token, line)
    record: dict[str, Any] = {
        "id": f"batch_{name}",
        "custom_id": line.custom_id,
        "line": line.number,
    }
    if line.source:
        record["source"] = line.source
    record["error"] = error
    record["response"] = response and {
        "status_code": response[0],
        "request_id": name,
        "body": response[1],
    }
    text = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if not text.isascii():
        for character in "\x85\u2028\u2029":  # some readers end a line at these
            text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    # The copy sheds orjson's spare room, which is several times the text.
    return Recorded(line.number, error is not None, bytes(memoryview(text)))
