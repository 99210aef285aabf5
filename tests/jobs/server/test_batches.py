import gzip
import socket
import threading
import time

import openai
import orjson
import pytest
from openai.types import Batch

from batchmill.jobs import JobOptions
from batchmill.jobs.errors import UsageError
from batchmill.jobs.server.admission import parse_aliases
from batchmill.jobs.settings import Settings
from batchmill.jobs.state import catalog
from batchmill.jobs.tick import Tick
from testkit.fleet import prompts
from testkit.handwork import answer, answer_all, claim
from testkit.services import eventually
from testkit.serving import CHAT, chat_lines, in_thread

MOMENTS = ("finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


def looked_up(server, job):
    batch = server.api.batches.retrieve(job)
    Batch.model_validate(batch.to_dict(), strict=True)
    return batch, {name for name in MOMENTS if getattr(batch, f"{name}_at")}


def test_the_objects_have_openais_fields_and_no_others_but_the_documented(server):
    batch = server.create(chat_lines(1))
    assert batch.to_dict().keys() == Batch.model_fields.keys() | {
        "priority",
        "waiting_reason",
        "seconds_left",
    }
    file = server.api.files.retrieve(batch.input_file_id)
    assert file.to_dict().keys() == type(file).model_fields.keys()
    assert (batch.endpoint, batch.completion_window, batch.metadata) == (CHAT, "24h", None)
    assert batch.expires_at == batch.created_at + 86_400


def test_a_completed_batch_has_only_the_files_that_have_lines_and_cannot_be_cancelled(server):
    job = answer_all(server.client, server.create(chat_lines(2)).id)
    batch, moments = looked_up(server, job)
    assert (batch.status, moments) == ("completed", {"finalizing", "completed"})
    assert (batch.error_file_id, batch.errors, batch.usage.total_tokens) == (None, None, 8)
    with pytest.raises(openai.ConflictError):
        server.api.batches.cancel(job)


def test_cancelling_keeps_what_is_done(server):
    job = server.create(chat_lines(3)).id
    lease = claim(server.client, job)
    answer(lease, lease.unrecorded_lines()[:1])
    assert server.api.batches.cancel(job).status == "cancelling"
    answer(lease, lease.unrecorded_lines()[-2:])
    Tick(server.client).run()

    batch, moments = looked_up(server, job)
    assert (batch.status, moments) == ("cancelled", {"cancelling", "cancelled"})
    assert len(server.records(batch.output_file_id)) == batch.request_counts.completed > 0
    assert server.api.batches.cancel(job) == batch


def test_a_batch_expires_after_its_window(server, monkeypatch):
    day, week = (
        server.create(chat_lines(2), completion_window=window).id for window in ("24h", "7d")
    )
    later = time.time() + 86_401
    monkeypatch.setattr(time, "time", lambda: later)
    Tick(server.client).run()

    batch, moments = looked_up(server, day)
    assert (batch.status, moments, batch.output_file_id) == ("expired", {"expired"}, None)
    assert {record["error"]["code"] for record in server.records(batch.error_file_id)} == {
        "batch_expired"
    }
    assert looked_up(server, week)[0].status == "in_progress"


def test_a_job_from_the_cli_is_a_batch_and_pages_come_newest_first(server):
    jobs = [server.client.submit(prompts(1), id=f"job-{n}") for n in range(5)]
    page = server.api.batches.list(limit=2)
    assert (page.has_more, page.first_id, page.last_id) == (True, "job-4", "job-3")
    assert [batch.id for batch in page] == jobs[::-1]
    assert server.api.batches.list(limit=2, after="job-2").has_more is False

    batch, _ = looked_up(server, answer_all(server.client, "job-0"))
    assert (batch.endpoint, batch.input_file_id, batch.expires_at) == ("/v1/completions", "", None)
    assert server.records(batch.output_file_id) == list(server.client.results("job-0"))
    job = server.client.submit(prompts(1), options=JobOptions(expires_in="90m"))
    assert looked_up(server, job)[0].completion_window == "1.5h"


def test_a_wrong_order_is_refused_by_its_parameter(server):
    results = looked_up(server, answer_all(server.client, server.create(chat_lines(1)).id))[0]
    order = {"input_file_id": results.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    for change, status, param in [
        ({"input_file_id": "file-none"}, 404, "input_file_id"),
        ({"input_file_id": results.output_file_id}, 400, "input_file_id"),
        ({"input_file_id": server.upload(b"\n\n").id}, 400, "input_file_id"),
        ({"input_file_id": server.upload(b"PK\x03\x04").id}, 400, "input_file_id"),
        ({"endpoint": "/v1/moderations"}, 400, "endpoint"),
        ({"completion_window": "1h"}, 400, "completion_window"),
        ({"metadata": {str(n): "" for n in range(17)}}, 400, "metadata"),
        ({"metadata": {"a": "x" * 513}}, 400, "metadata.a"),
        ({"metadata": {"a": 1}}, 400, "metadata.a"),
        ({"extra_body": {"queue": "gpu"}}, 400, "queue"),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            server.api.batches.create(**order | change)
        error = refusal.value
        assert (error.status_code, error.param) == (status, param), error.message
        assert (error.type, error.request_id[:4]) == ("invalid_request_error", "req_")

    whole = orjson.dumps(order)[:-1]
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 99_999, whole + b',"metadata":{"\\ud800":""}}'):
        headers = {"content-type": "application/json"}
        reply = server.http.post("/v1/batches", content=body, headers=headers)
        assert reply.status_code == 400
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert len(server.api.batches.list().data) == 1


def test_a_route_that_is_not_here_says_which_are(server):
    with pytest.raises(openai.NotFoundError, match="/v1/batches"):
        server.api.chat.completions.create(model="echo", messages=[])
    assert server.http.put("/v1/files").headers["allow"] == "POST, GET"


def test_an_idempotency_key_makes_one_batch(server):
    key = {"extra_headers": {"Idempotency-Key": "tuesday"}}
    assert server.create(chat_lines(2), **key).id == server.create(chat_lines(2), **key).id
    with pytest.raises(openai.ConflictError):
        server.create(chat_lines(3), **key)
    assert len(server.api.batches.list().data) == 1


def test_a_caller_who_hangs_up_during_intake_gets_no_batch(server, monkeypatch):
    file = server.upload(chat_lines(9000))
    store, reached, hung_up, streams = server.client.store, *map(threading.Semaphore, (0, 0)), []
    open_now = store.open

    def open_slowly(*arguments):
        reached.release()
        hung_up.acquire()
        streams.append(open_now(*arguments))
        return streams[-1]

    monkeypatch.setattr(store, "open", open_slowly)
    body = orjson.dumps({"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"})
    head = b"POST /v1/batches HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        reached.acquire()
    server.http.get("/healthz")
    hung_up.release()

    eventually(lambda: 'route="/v1/batches"' in server.http.get("/metrics").text)
    assert streams[0].closed
    assert server.api.batches.list().data == []


@pytest.mark.parametrize(
    "save", [gzip.compress, lambda data: data.decode().replace("\n", "\r\n").encode("utf-16")]
)
def test_a_compressed_or_windows_file_is_the_same_batch(server, save):
    def requests(content):
        lease = claim(server.client, server.create(content).id)
        return lease.unrecorded_lines()

    content = chat_lines(3, special={2: "naïve"})
    assert requests(save(content)) == requests(content)


def test_an_alias_is_fixed_into_the_job(tmp_path):
    commit = "a" * 40
    aliases = [
        f"gpt-4o-mini=org/small,revision={commit},quantize=int4,queue=gpu",
        "gpt-4o=org/large,revision=v2,dtype=bf16,kv_dtype=int8,queue=gpu",
    ]
    with in_thread(tmp_path, aliases=aliases) as server:
        second = chat_lines(2, "gpt-4o").splitlines()[1]
        batch = server.create(b"{no\n" + chat_lines(1, "gpt-4o-mini") + second)
        plain = server.create(chat_lines(1, "org/other"))
        with pytest.raises(openai.BadRequestError, match="one queue"):
            server.create(chat_lines(1, "org/other") + second)

    job = catalog.load(server.client.store, batch.id)
    assert (job.options.queue, server.client.status(plain.id).queue) == ("gpu", "default")
    assert [(m.location, m.revision, m.quantize, m.dtype) for m in job.models] == [
        ("org/small", commit, "int4", None),
        ("org/large@v2", None, None, "bfloat16"),
    ]
    assert ([m.kv_dtype for m in job.models], job.format) == ([None, "int8"], 2)
    assert len(list(catalog.active(server.client.store))) == 2


@pytest.mark.parametrize(
    ("aliases", "complaint"),
    [
        (["small"], "NAME=MODEL"),
        (["small=org/a,int8"], "NAME=MODEL"),
        (["small=org/a,quantize=int3"], "int8"),
        (["small=org/a,colour=red"], "no such option"),
        (["small=org/a,queue=../x"], "queue name"),
        (["small=org/a@v1,revision=v2"], "two revisions"),
        (["small=org/a", "small=org/b"], "twice"),
        (["small=other/a"], "BATCHMILL_MODELS"),
    ],
)
def test_a_wrong_alias_is_explained(aliases, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_aliases(aliases, "default", Settings(models="org/*"))
