"""What `run --limit` prints: each line's prompt, and then its answer."""

from collections.abc import Iterator
from itertools import islice

import orjson

from batchmill.jobs.cli.report import plain
from batchmill.jobs.endpoints import ENDPOINTS, endpoint_of
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.endpoints.embeddings import EmbeddingRequest
from batchmill.jobs.local.sample import first_requests
from batchmill.jobs.records import Line, Record
from batchmill.jobs.results.downloads import final_records
from batchmill.jobs.state import catalog
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import open_store

_SHOWN_LINES = 50
_SHOWN_CHARACTERS = 2000
_SHOWN_NUMBERS = 5  # of an embedding, or of the labels' probabilities
_MARGIN = 12


def show(address: str, manifest: Manifest) -> None:
    store = open_store(address)
    records = [record for record, _ in islice(final_records(store, manifest), _SHOWN_LINES)]
    requests = first_requests(store, catalog.load(store, manifest.id), len(records))
    for record in records:
        number, custom_id = record["line"], record["custom_id"]
        is_named = custom_id not in (None, f"line-{number}")
        print(plain(f"Line {number} ({custom_id})" if is_named else f"Line {number}"))
        for label, text in _passages(record, requests.get(number)):
            print(_indented(label, text))
        print(flush=True)
    if rest := manifest.request_counts.total - len(records):
        print(f"The other {rest:,} lines are in the result files.", flush=True)


def _passages(record: Record, request: Line | None) -> Iterator[tuple[str, str]]:
    if request:
        for part in ENDPOINTS[request.url].prompt_parts(orjson.loads(request.body)):
            yield part.label, _text_of(part)
    if error := record["error"]:
        yield "error", f"{error['code']}: {error['message']}"
    elif response := record["response"]:
        body = response["body"]
        endpoint = endpoint_of(body["id"])
        for part in endpoint.answer_parts(body):
            if endpoint.schema is EmbeddingRequest:
                vector = orjson.loads(part.text)
                start = ", ".join(f"{number:.3f}" for number in vector[:_SHOWN_NUMBERS])
                yield "embedding", f"{start}, … ({len(vector):,} numbers)"
                continue
            if part.reasoning:
                yield "reasoning", part.reasoning
            yield "cut short" if part.label == "length" else "answer", _text_of(part)
        if shares := body.get("choices", [{}])[0].get("label_probabilities"):
            likeliest = sorted(shares, key=shares.get, reverse=True)[:_SHOWN_NUMBERS]
            yield "labels", ", ".join(f"{label} {shares[label]:.2f}" for label in likeliest)


def _text_of(part: TextPart) -> str:
    calls = (orjson.dumps(call).decode() for call in part.tool_calls)
    return "\n".join(filter(None, [part.text, *calls]))


def _indented(label: str, text: str) -> str:
    """Every line of the text is indented, so that none can pass for a heading."""
    if (omitted := len(text) - _SHOWN_CHARACTERS) > 0:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} [… {omitted:,} characters …] {text[-half:]}"
    lines = f"\n{' ' * (_MARGIN + 1)}".join(map(plain, text.split("\n")))
    return f"{plain(f'  {label}:'):<{_MARGIN}} {lines}"
