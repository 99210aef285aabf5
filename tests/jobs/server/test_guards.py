import gzip
from urllib.parse import quote

import openai
import pytest

from batchmill.jobs.server.api import batches
from batchmill.jobs.server.guard import is_loopback
from batchmill.jobs.state import catalog
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.serving import CHAT, chat_lines, in_thread


def test_only_loopback_spellings_count_as_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.8.9.1", "::1", "localhost", "LOCALHOST"]))
    assert not any(
        map(is_loopback, ["", "0.0.0.0", "::", "127.0.0.1.example", "localhost.example"])
    )


def test_the_key_guards_everything_but_health(tmp_path):
    with in_thread(tmp_path, api_key="sésame") as server:
        job = answer_all(server.client, server.client.submit(prompts(1)))
        api = ["/v1/files", "/v1/batches", f"/v1/files/file-output-{job}/content"]
        pages = ["/", "/workers", "/schedules", "/evaluations", "/metrics", "/openapi.json"]
        pages += [f"/jobs/{job}{rest}" for rest in ("", "/results", "/files/output.jsonl")]

        def statuses(paths, authorization=None, **options):
            headers = {"authorization": authorization.encode()} if authorization else {}
            return {server.http.get(path, headers=headers, **options).status_code for path in paths}

        for wrong in (None, "Bearer", "Bearer sésam", "Bearer sésame2", "sésame", "Basic é!"):
            assert statuses([*api, *pages, "/nothing", "/health/../v1/files"], wrong) == {401}
        assert statuses(pages, auth=("sésame", "wrong")) == {401}
        assert statuses(api + pages, "Bearer sésame") == {200}
        assert statuses(pages, auth=("anyone", "sésame")) == {200}
        assert statuses(api, auth=("anyone", "sésame")) == {401}
        assert statuses(["/health", "/healthz"]) == {200}
        assert server.http.post(f"/v1/batches/{job}/cancel").status_code == 401
        with pytest.raises(openai.AuthenticationError) as refusal:
            server.api.with_options(api_key="wrong").files.list()
        assert refusal.value.code == "invalid_api_key"


def test_another_site_is_refused_however_it_shows(server):
    job = server.create(chat_lines(1)).id
    for headers in [
        {"origin": "http://site.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://["},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        {"host": "site.example", "origin": "http://site.example"},
        {"host": "127.0.0.1.site.example"},
    ]:
        for method, path in [("POST", f"/v1/batches/{job}/cancel"), ("GET", "/"), ("OPTIONS", "/")]:
            reply = server.http.request(method, path, headers=headers)
            assert reply.status_code == 403, (headers, path)
            assert "access-control-allow-origin" not in reply.headers
    assert server.client.status(job).status == "in_progress"

    link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    assert server.http.get(f"/jobs/{job}", headers=link).status_code == 200
    assert server.http.get("/v1/batches", headers=link).status_code == 403
    assert server.http.get("/v1/batches", headers={"host": "[::1]:8000"}).status_code == 200


def test_sizes_are_limited_however_they_are_declared_or_packed(tmp_path):
    limit = 100_000
    with in_thread(tmp_path, max_file_bytes=limit) as server:
        assert server.upload(b"x" * limit).bytes == limit
        for size in (limit + 1, 20 << 20):
            with pytest.raises(openai.APIStatusError) as refusal:
                server.upload(b"x" * size)
            assert (refusal.value.status_code, refusal.value.code) == (413, "request_too_large")
        chunks = (b" " * 1000 for _ in range(300))
        assert server.http.post("/v1/batches", content=chunks).status_code == 413
        assert len(server.api.files.list().data) == 1

        packed = chat_lines(2000)
        for complaint in ("unpacks to more", "unpacks to more", "more than twice"):
            packed = gzip.compress(packed)
            with pytest.raises(openai.BadRequestError, match=complaint):
                server.create(packed)


def test_lines_are_limited_in_an_array_too(server, monkeypatch):
    monkeypatch.setattr(batches, "MAX_LINES", 3)
    assert server.create(chat_lines(3)).request_counts.total == 3
    for content in (chat_lines(4), b"[%b]" % b",".join(chat_lines(4).splitlines())):
        with pytest.raises(openai.BadRequestError, match="more than 3 lines"):
            server.create(content)


def test_no_id_reaches_a_file_or_a_key_that_is_not_the_apis(server, tmp_path):
    secret = tmp_path / "secret.jsonl"
    secret.write_bytes(chat_lines(1))
    job = answer_all(server.client, server.create(chat_lines(1)).id)
    names = [str(secret), "../secret.jsonl", "store.json", f"jobs/{job}/job.json", "\0", "x" * 999]
    names += [f"file-output-{tail}" for tail in ("..", f"{job}/../{job}", f"{job}\n")]
    for name in names:
        encoded = quote(name, safe="").replace(".", "%2E")
        for path in ("/v1/files/{}/content", "/v1/batches/{}", "/jobs/{}", "/evaluations/{}"):
            assert server.http.get(path.format(encoded)).status_code == 404, (name, path)
        assert server.http.get(f"/jobs/{job}/files/{encoded}").status_code == 404
        assert server.http.delete(f"/v1/files/{encoded}").status_code == 404
        order = {"input_file_id": name, "endpoint": CHAT, "completion_window": "24h"}
        assert server.http.post("/v1/batches", json=order).status_code in (400, 404)
    assert server.http.get(f"/jobs/{job}/files/job.json").status_code == 404


@pytest.mark.parametrize(
    ("patterns", "allowed", "refused"),
    [
        ("*", ["org/a", "org/a@v1"], ["/models/a", "s3://bucket/a", "../a", "./a", "~", "a/b/c"]),
        ("*/*", ["org/a"], ["/models/a", "s3://bucket/a", "a"]),
        (
            "org/*,/models/*,s3://bucket/a",
            ["org/a@v1", "/models/a", "s3://bucket/a"],
            ["other/a", "org/../a", "/models/../a", "/private/a", "s3://bucket/a@b"],
        ),
    ],
)
def test_a_place_is_a_model_only_if_the_operator_named_it(
    patterns, allowed, refused, tmp_path, monkeypatch
):
    monkeypatch.setenv("BATCHMILL_MODELS", patterns)
    with in_thread(tmp_path) as server:
        for model in allowed:
            assert server.create(chat_lines(1, model)).status == "in_progress", model
        for model in refused:
            batch = server.create(chat_lines(1, model))  # it fails with no worker in sight
            assert (batch.status, batch.errors.data[0].code) == ("failed", "model_not_found")
            assert batch.failed_at and batch.request_counts.failed == 1


def test_a_refused_model_fails_only_its_own_lines_and_no_retry_revives_it(server, tmp_path):
    private = chat_lines(2, str(tmp_path)).splitlines()[1]
    job = server.create(chat_lines(1) + private).id
    server.api.batches.cancel(job)
    again = answer_all(server.client, server.client.retry(job))
    errors = [record["error"] for record in server.client.results(again)]
    assert [error and error["code"] for error in errors] == [None, "model_not_found"]


def test_a_hub_id_is_never_taken_for_a_folder_of_that_name(server, tmp_path, monkeypatch):
    (tmp_path / "private/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    job = catalog.load(server.client.store, server.create(chat_lines(1, "private/model")).id)
    assert job.models[0].location == "private/model@main"
