import socket
import time

import openai
import pytest

from batchmill.jobs.tick import Tick
from testkit.handwork import answer_all
from testkit.services import eventually
from testkit.serving import chat_lines, in_thread

FORM = {"content-type": "multipart/form-data; boundary=b"}
HOUR = {"anchor": "created_at", "seconds": 3600}


def part(name, value):
    return b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name, value)


def stored(server):
    folder = server.client.store._root / "files"
    return [path for path in folder.rglob("*") if path.is_file()]


def finished(server, content, **options):
    batch = server.create(content, **options)
    answer_all(server.client, batch.id)
    return server.api.batches.retrieve(batch.id)


def test_a_file_comes_back_as_it_went_in_until_it_is_deleted(server):
    content = bytes(range(256)) * 9000 + b"\r\n--"
    file = server.upload(content, "données 1.jsonl")
    assert (file.bytes, file.filename, file.purpose) == (len(content), "données 1.jsonl", "batch")
    assert abs(file.created_at - time.time()) < 600
    assert server.api.files.retrieve(file.id) == file
    assert server.api.files.content(file.id).content == content

    assert server.api.files.delete(file.id).deleted
    for call in (server.api.files.retrieve, server.api.files.content, server.api.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)
    assert stored(server) == []


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_every_page_size_order_and_purpose_lists_each_file_once(kind, request, tmp_path):
    store = request.getfixturevalue("s3_store") if kind == "s3" else tmp_path
    with in_thread(store) as server:
        made = []
        for failures in (b"", b"{no\n"):
            batch = finished(server, chat_lines(1) + failures)
            made += filter(None, [batch.input_file_id, batch.output_file_id, batch.error_file_id])
        made.append(server.create(chat_lines(1)).input_file_id)

        def ids(**options):
            return [file.id for file in server.api.files.list(**options)]

        for limit in (1, 4):
            assert ids(limit=limit, order="asc") == made
            assert ids(limit=limit) == made[::-1]
        results = [name for name in made if "batch_" in name]
        assert ids(limit=2, order="asc", purpose="batch_output") == results
        assert ids(purpose="batch") == [name for name in made[::-1] if name not in results]
        assert ids(purpose="fine-tune") == []

        for file in server.api.files.list(limit=1):  # each cursor names a deleted file
            server.api.files.delete(file.id)
        assert ids() == []


def test_deleting_files_removes_their_bytes_and_leaves_the_batch(server):
    batch = server.create(chat_lines(2))
    server.api.files.delete(batch.input_file_id)
    answer_all(server.client, batch.id)
    batch = server.api.batches.retrieve(batch.id)
    assert len(server.records(batch.output_file_id)) == 2

    server.api.files.delete(batch.output_file_id)
    assert server.client.store.get(f"jobs/{batch.id}/output.jsonl") is None
    assert server.api.batches.retrieve(batch.id) == batch
    assert "deleted" in server.http.get(f"/jobs/{batch.id}/results").text


def test_files_expire_when_asked_and_the_tick_removes_them(server, monkeypatch):
    kept, brief = server.upload(b"kept"), server.upload(b"brief", expires_after=HOUR)
    assert (kept.expires_at, brief.expires_at) == (None, brief.created_at + 3600)
    batch = server.create(chat_lines(1), output_expires_after=HOUR)
    now = time.time

    def after(minutes):
        monkeypatch.setattr(time, "time", lambda: now() + minutes * 60)
        visible = {file.id for file in server.api.files.list()}
        assert not Tick(server.client).run().troubles
        return visible

    assert brief.id in after(59)
    assert brief.id not in after(61)
    answer_all(server.client, batch.id)  # its results' hour starts only now
    output = server.api.batches.retrieve(batch.id).output_file_id
    assert output in after(120)
    assert after(122) == {kept.id, batch.input_file_id}
    assert server.client.store.get(f"jobs/{batch.id}/output.jsonl") is None
    assert len(stored(server)) == 4


def test_a_bad_form_is_refused_by_name_and_leaves_nothing(server):
    file, purpose, end = part(b"file", b"{}"), part(b"purpose", b"batch"), b"--b--\r\n"
    assert server.http.post("/v1/files", content=b"{}").status_code == 400
    for form, param in [
        (file + end, "purpose"),
        (purpose + end, "file"),
        (purpose + part(b"file", b"") + end, "file"),
        (purpose + file + file + end, "file"),
        (file + part(b"purpose", b"fine-tune") + end, "purpose"),
        (file + part(b"purpose", b"x" * 9999) + end, "purpose"),
        (file + purpose + part(b"colour", b"red") + end, "colour"),
        (file + purpose + part(b"expires_after[seconds]", b"3600") + end, "expires_after.anchor"),
        (purpose + file, None),
        (b"--b\r\n\r\nnameless\r\n" + end, None),
        (b"--b\r\nno colon\r\n\r\n", None),
    ]:
        reply = server.http.post("/v1/files", content=form, headers=FORM)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), form
    assert stored(server) == []
    assert server.http.post("/v1/files", content=file + purpose + end, headers=FORM).is_success


def test_an_upload_that_is_cut_short_leaves_nothing(server):
    head = b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n"
    head += b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(head + part(b"purpose", b"batch") + part(b"file", b"x" * (3 << 20)))
        eventually(lambda: stored(server))
    eventually(lambda: not stored(server))


def test_a_file_name_is_only_text(server):
    name = "../../store.json\";<b>\u202e'.html"
    file = server.upload(b"<script>alert(1)</script>", name)
    headers = server.api.files.content(file.id).response.headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"].startswith('attachment; filename=".._.._store.json_')
    assert sorted(path.parent.name for path in stored(server)) == ["contents", "notes"]
