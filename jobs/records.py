"""An input line as a shard stores it, and the record that it ends as."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import orjson

UNRUN = frozenset({"batch_cancelled", "batch_expired", "batch_aborted"})  # the job ended first
_MACHINE_FAULTS = frozenset({"out_of_memory", "engine_crashed", "request_timeout"})
RETRYABLE = UNRUN | _MACHINE_FAULTS
ENGINE_FAULTS = _MACHINE_FAULTS | {"non_finite_logits"}
LOAD_FAILURES = frozenset({"model_not_found", "model_load_failed"})

# A quote within a text is escaped, so the first match is the record's own field.
RESPONSE_FIELD = b',"response":'
_ANSWER_START = b'"body":{"id":"'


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


class AnswerUsage(NamedTuple):
    """What one answer adds to its job's counts, whatever its endpoint."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reasons: Sequence[str] = ()
    reasoning_tokens: int = 0  # among the completion tokens
    incomplete_reasoning: int = 0  # choices that ran out of tokens while thinking


class Problem(NamedTuple):
    """Why a line fails. Stored documents hold it as an array, so its fields keep their order."""

    code: str
    message: str
    param: str | None = None  # the top-level field at fault


INPUT_LOST = Problem(
    "input_lost", "The store's only copy of this line was damaged or deleted. Submit it again."
)


class Line(NamedTuple):
    """A line of the input. One that intake refused has no url or body."""

    number: int
    custom_id: str | None
    source: Mapping[str, Any] | None
    url: str = ""
    body: bytes = b""

    @classmethod
    def of(cls, record: Record) -> "Line":
        return cls(record["line"], record["custom_id"], record.get("source"))

    def seed(self, job_seed: int) -> int:
        """The seed of a request that has none. A change here would change jobs' answers."""
        digest = hashlib.sha256(f"{job_seed}:{self.custom_id}".encode()).digest()
        return int.from_bytes(digest[:8], "big") >> 1


class Recorded(NamedTuple):
    """An encoded record, with its line number and whether it belongs in errors.jsonl."""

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
    return b"".join(part for record in records for part in (b"%d\t%d\t" % record[:2], record.text))


def unpack_records(checkpoint: bytes) -> Iterator[Recorded]:
    """Each text is copied only once, since one can be very large. Raises ValueError."""
    start = 0
    while start < len(checkpoint):
        tab = checkpoint.index(b"\t", start)
        end = checkpoint.index(b"\n", tab) + 1
        failed = checkpoint.startswith(b"\t1\t", tab)
        yield Recorded(int(checkpoint[start:tab]), failed, checkpoint[tab + 3 : end])
        start = end


def parse_record(text: bytes) -> Record:
    """Raises ValueError unless the text is one whole record."""
    return _checked(orjson.loads(text))


def parse_head(text: bytes) -> Record:
    """A record without its response, which may be too large to parse. Raises ValueError."""
    if not text.endswith(b"}\n"):
        raise ValueError("the record is cut short")
    return _checked(orjson.loads(text[: text.index(RESPONSE_FIELD)] + RESPONSE_FIELD + b"null}"))


def _checked(record: object) -> Record:
    match record:
        case {"custom_id": _, "line": int(), "error": None | {"code": str()}, "response": _}:
            return cast("Record", record)
    raise ValueError("it is not a record")


def encodable(message: str) -> str:
    """A message may quote half a surrogate pair, which UTF-8 cannot hold."""
    return message.encode(errors="replace").decode()


def request_id(job_token: str, line: Line) -> str:
    return f"req_{job_token}{line.number:010d}"


def answer_id(prefix: str, job_token: str, line: Line) -> str:
    return prefix + request_id(job_token, line).removeprefix("req_")


def copied(job_token: str, line: Line, id_prefix: str, original: bytes) -> Recorded:
    """A result for `line` with another record's answer, which may be too large to parse."""
    own = result(job_token, line, {"id": answer_id(id_prefix, job_token, line)})
    old_id = original.index(_ANSWER_START, original.index(RESPONSE_FIELD)) + len(_ANSWER_START)
    rest = memoryview(original)[original.index(b'"', old_id) + 1 :]
    return own._replace(text=own.text.removesuffix(b"}}}\n") + rest)


def result(job_token: str, line: Line, body: dict[str, Any]) -> Recorded:
    return _record(job_token, line, None, (200, body))


def failure(job_token: str, line: Line, problem: Problem, *, ran: bool = False) -> Recorded:
    code, message, param = problem
    message = encodable(message)
    error = RecordError(code=code, message=message, param=param, retryable=code in RETRYABLE)
    is_fault = code in ENGINE_FAULTS
    status, kind = (500, "server_error") if is_fault else (400, "invalid_request_error")
    body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return _record(job_token, line, error, (status, body) if ran else None)


def _may_hold(text: bytes, character: bytes) -> bool:
    """One byte is found far faster than several, so a rare last byte is looked for."""
    end = 0
    for _ in range(len(text) >> 8):
        if not (end := text.find(character[-1], end) + 1):
            return False
        if text.endswith(character, 0, end):
            break
    return True


def _record(
    job_token: str,
    line: Line,
    error: RecordError | None,
    response: tuple[int, dict[str, Any]] | None,
) -> Recorded:
    name = request_id(job_token, line)
    record: dict[str, Any]
    record = {"id": f"batch_{name}", "custom_id": line.custom_id, "line": line.number}
    if line.source:
        record["source"] = line.source
    record["error"], record["response"] = error, None
    if response:
        record["response"] = {"status_code": response[0], "request_id": name, "body": response[1]}
    text = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if not text.isascii():
        for character in "\x85\u2028\u2029":  # some readers end a line at these
            if _may_hold(text, encoded := character.encode()):
                text = text.replace(encoded, b"\\u%04x" % ord(character))
    # A copy frees orjson's over-allocation. A large buffer's spare pages were never resident.
    text = text if len(text) > 1 << 20 else bytes(memoryview(text))
    return Recorded(line.number, error is not None, text)
