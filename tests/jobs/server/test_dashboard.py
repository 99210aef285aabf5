"""What the pages find in jobs that are large, unfinished or odd."""

import csv
import html
import re
import time

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.reports.report import RunSummary
from batchmill.jobs.schedules import editing, registry
from batchmill.jobs.server.dashboard import reading, search
from batchmill.jobs.server.progress import JobStats
from batchmill.jobs.server.templates import duration
from batchmill.jobs.state import catalog
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.state.job import JobState
from batchmill.jobs.submit import sharding
from testkit.evaluating import answer_job, doubler, submit, tick, write_suite
from testkit.fleet import prompts
from testkit.handwork import answer, answer_all, claim


def shown(server, path, direction="next"):
    """The prompt of each line on the page, and the link to the next or previous page."""
    reply = server.http.get(path)
    assert reply.status_code == 200
    found = {}
    for article in reply.text.split("<article")[1:]:
        prompt = re.search(r"topic \d+ question (\d+)", article)
        found[int(re.search(r"Line (\d+)", article)[1])] = prompt and int(prompt[1])
    link = re.search(rf'rel="{direction}" href="([^"]*)"', reply.text)
    return found, link and link[1].replace("&amp;", "&")


def answer_each_shard(client, job):
    """The job does not end, as no tick comes."""
    for shard in range(len(catalog.load(client.store, job).shards)):
        lease = claim(client, job, shard)
        answer(lease, lease.unrecorded_lines())


@pytest.mark.parametrize("has_ended", [False, True])
def test_any_page_of_a_job_with_many_sections_has_its_own_prompts(server, monkeypatch, has_ended):
    monkeypatch.setattr(sharding, "SECTION_LINES", 40)
    monkeypatch.setattr(reading, "_NEAR_BYTES", 500)
    lines = [
        "" if 50 < line <= 140 else "{no" if line % 10 == 0 else request
        for line, request in enumerate(prompts(400), start=1)
    ]
    job = server.client.submit(lines, options=JobOptions(shard_size=20))
    answer_all(server.client, job) if has_ended else answer_each_shard(server.client, job)
    assert server.client.status(job).is_finished == has_ended
    good = [line for line, request in enumerate(lines, start=1) if isinstance(request, dict)]

    for start in (1, 2, 39, 100, 141, 255, 380, 399, 400, 10**30):
        expected = [line for line in good if line >= start]
        found, link = shown(server, f"/jobs/{job}/results?from={start}")
        assert found == {line: line for line in expected[:25]}
        assert link == (f"?from={expected[25]}" if expected[25:] else None)
        expected = [line for line in good if line <= start]
        found, link = shown(server, f"/jobs/{job}/results?to={start}", "prev")
        assert list(found.items()) == [(line, line) for line in expected[-25:]]
        assert link == (f"?to={expected[-26]}" if expected[25:] else None)
        line = {start: start} if start in good else {start: None} if start in (380, 400) else {}
        assert shown(server, f"/jobs/{job}/lines/{start}")[0] == line
        reply = server.http.get(f"/jobs/{job}/find?custom_id=r{start}")
        assert reply.headers.get("location") == (
            f"/jobs/{job}/lines/{start}" if start in good else None
        )
    table = server.http.get(f"/jobs/{job}/files/results.csv").content.decode("utf-8-sig")
    numbers = [int(row["line"]) for row in csv.DictReader(table.splitlines())]
    assert numbers == [line for line, request in enumerate(lines, start=1) if request]


def test_a_retry_shows_its_originals_prompts_and_takes_no_credit_for_its_speed(server):
    client = server.client
    job = client.submit(prompts(8), options=JobOptions(shard_size=4))
    lease = claim(client, job)
    answer(lease, lease.unrecorded_lines())
    client.cancel(job)
    again = client.retry(job)
    lease = claim(client, again)
    JobState.update(
        client.store,
        lease.job.state_key,
        lambda state: setattr(state, "started_at", time.time() - 1e6),
    )
    assert JobStats.read(client, again).tokens_per_second is None

    answer(lease, lease.unrecorded_lines()[:1])
    progress = JobStats.read(client, again)
    assert progress.tokens_per_second == pytest.approx(1e-6, rel=0.01)
    done = {record["line"]: record["line"] for record in client.results(again, partial=True)}
    assert (len(done), shown(server, f"/jobs/{again}/results")[0]) == (5, done)
    examples = shown(server, f"/jobs/{job}")[0]
    assert (len(examples), list(examples)) == (3, list(examples.values()))
    assert "4 of 8 lines, 4 not run" in server.http.get("/").text


def test_a_search_that_runs_out_of_time_goes_on_from_where_it_stopped(server, monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_SECONDS", 0)
    job = server.client.submit(["{no", "{no", "{no", {"model": "echo"}])
    found, link = {}, "?code=invalid_request"
    for _ in range(4):
        some, link = shown(server, f"/jobs/{job}/failures{link}")
        found |= some
    assert (list(found), link) == ([4], None)


def test_a_search_for_a_custom_id_goes_on_from_where_it_stopped(server, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 4)
    monkeypatch.setattr(search, "_SEARCH_SECONDS", 0)
    monkeypatch.setattr(search, "_PAGE_MATCHES", 2)
    requests, twins = prompts(60), [2, 3, 4, 5, 40, 58, 59]
    for line in twins:
        requests[line - 1]["custom_id"] = "a&b"
    job = server.client.submit(requests)
    found, links = [], ["?custom_id=a%26b"]
    for link in links:
        page = server.http.get(f"/jobs/{job}/find{link}").text
        found += map(int, re.findall(r">Line (\d+)<", page))
        links += map(html.unescape, re.findall(r'href="([^"]*)">Continue the search', page))
    assert (found, len(links)) == (twins, 5)


def test_a_job_without_line_lists_is_searched_by_its_records(server):
    job = answer_all(server.client, server.client.submit([*prompts(2), {"custom_id": "é"}]))
    store = server.client.store
    store.delete_folder(catalog.load(store, job).work_key("lines/"))
    assert server.http.get(f"/jobs/{job}/find?custom_id=r2").headers["location"].endswith("/2")
    page = server.http.get(f"/jobs/{job}/find?custom_id=é").text
    assert "No line has" not in page
    assert shown(server, re.search(r'href="([^"]*)">failures<', page)[1])[0] == {3: None}


@pytest.mark.parametrize("backwards", [False, True])
def test_a_page_reads_little_of_a_large_job(server, monkeypatch, backwards):
    monkeypatch.setattr(sharding, "SECTION_LINES", 50)
    client, read = server.client, []
    job = client.submit(prompts(1000), options=JobOptions(shard_size=25))
    answer_each_shard(client, job)
    get = client.store.get
    monkeypatch.setattr(client.store, "get", lambda key: read.append(key) or get(key))
    assert len(shown(server, f"/jobs/{job}/results?{'to' if backwards else 'from'}=510")[0]) == 25
    for kind in ("shards", "records", "lines"):
        assert 0 < len({key for key in read if f"/{kind}/" in key}) <= 4


@pytest.mark.parametrize("backwards", [False, True])
def test_reading_a_running_job_survives_its_end(server, monkeypatch, backwards):
    monkeypatch.setattr(sharding, "SECTION_LINES", 4)
    client = server.client
    job = client.submit(prompts(8))
    answer_each_shard(client, job)
    start = reading.END if backwards else 1
    texts = reading.texts(client, client.status(job), "output.jsonl", start, backwards)
    first = next(texts)
    answer_all(client, job)
    stored = client.store.get(f"jobs/{job}/output.jsonl").data.splitlines(keepends=True)
    assert [first, *texts] == (stored[::-1] if backwards else stored)


def test_records_larger_than_a_block_or_a_page_are_read_whole(server, monkeypatch):
    monkeypatch.setattr(reading, "_NEAR_BYTES", 64)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(search, "_PAGE_BYTES", 1500)
    job = answer_all(server.client, server.client.submit(prompts(5)), "line\r\n" * 100)
    assert shown(server, f"/jobs/{job}/results?to=end", "prev") == ({4: 4, 5: 5}, "?to=3")
    assert shown(server, f"/jobs/{job}/results?from=2") == ({2: 2, 3: 3}, "?from=4")


def test_a_retry_does_not_link_to_its_deleted_original(server):
    client = server.client
    client.cancel(client.submit(prompts(1), id="old"))
    again = client.retry("old")
    assert 'href="/jobs/old"' in server.http.get(f"/jobs/{again}").text
    client.delete("old")
    page = server.http.get(f"/jobs/{again}").text
    assert ('href="/jobs/old"' in page, "old (deleted)" in page) == (False, True)


def test_an_evaluation_leads_to_its_job_until_it_has_a_report(server, tmp_path):
    submit(server.client, write_suite(tmp_path), "a")
    assert server.http.get("/evaluations/a").headers["location"] == "/jobs/a"
    answer_job(server.client, "a", doubler())
    tick(server.client)
    paths = ["a", "a/items/main/double.json", "a/items/main/other.json", "b/items/main/double.json"]
    statuses = [server.http.get(f"/evaluations/{path}").status_code for path in paths]
    assert statuses == [200, 200, 404, 404]


def test_an_old_unfinished_job_stays_on_top_and_says_what_it_lacks(server):
    server.client.submit(prompts(1), id="old", options=JobOptions(queue="gpu"))
    ended = [server.client.submit(["{no"], id=f"job-{n}") for n in range(27)]

    def ids(path):
        return re.findall(r'href="/jobs/([^"]+)"', server.http.get(path).text)

    assert ids("/") == ["old", *ended[:1:-1]]
    assert ids(shown(server, "/")[1]) == ["job-1", "job-0"]
    assert "batchmill worker --queue gpu" in server.http.get("/").text


def test_an_empty_store_has_every_page_and_a_wrong_address_a_page_that_says_so(server):
    for path in ("/", "/workers", "/schedules", "/evaluations"):
        assert "batchmill " in server.http.get(path).text
        assert server.http.post(path).status_code == 405
    assert "no older evaluations" in server.http.get("/evaluations?after=../%00").text
    for path, status in [
        ("/jobs/<b>", 404),
        ("/?after=none", 404),
        ("/jobs/a/results?from=x", 400),
    ]:
        reply = server.http.get(path, headers={"accept": "text/html"})
        assert (reply.status_code, "<b>" in reply.text, "<nav" in reply.text) == (
            status,
            False,
            True,
        )


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0.2, "1 s"), (59.6, "1 min"), (61, "1 min 1 s"), (3605, "1 h"), (90_061, "1 d 1 h")],
)
def test_a_duration_is_its_two_largest_units(seconds, words):
    assert duration(seconds) == words


def test_a_filter_that_matches_nothing_does_not_deny_the_other_failures(server):
    page = server.http.get(f"/jobs/{server.client.submit(['{no'])}/failures?code=%22><b>").text
    assert ("no failures with this code." in page, "<b>" in page) == (True, False)


def test_a_job_whose_shards_were_deleted_still_shows_its_results(server):
    job = answer_all(server.client, server.client.submit(prompts(2)))
    store = server.client.store
    store.delete_folder(catalog.load(store, job).work_key("shards/"))
    assert shown(server, f"/jobs/{job}/results")[0] == {1: None, 2: None}


def test_a_models_name_is_shown_whole_and_cannot_turn_the_text_after_it(server):
    server.client.submit(prompts(1, model="a\u202eb"))
    assert "<bdi>a\u202eb</bdi>" in server.http.get("/").text
    numbers = dict.fromkeys(["started_at", "seen_at", "shards", "lines", "completion_tokens"], 0)
    facts = {"name": "w", "queue": "q", "until": time.time() + 600, "device": None, "jobs": []}
    worker = WorkerInfo(model="org/m@main-2", **facts, **numbers)
    server.client.store.put(worker.key, worker.encode())
    assert "org/m@main-2" in server.http.get("/workers").text


def test_a_slow_worker_shows_on_the_pages_of_jobs_and_of_workers(server):
    warning, escaped = "The <b> kernel failed.", "The &lt;b&gt; kernel failed."
    job = server.client.submit(prompts(2))
    lease = claim(server.client, job)
    lease.report_loaded([warning])
    lease.write()
    numbers = dict.fromkeys(["started_at", "seen_at", "shards", "lines", "completion_tokens"], 0)
    facts = {"name": "w", "queue": "q", "until": time.time() + 600, "device": None, "jobs": []}
    worker = WorkerInfo(model=None, warnings=[warning], **facts, **numbers)
    server.client.store.put(worker.key, worker.encode())
    for path in ("/", f"/jobs/{job}", "/workers"):
        assert escaped in server.http.get(path).text


@pytest.mark.parametrize(
    ("verdict", "badge"), [("regressed", "regressed"), ("inconclusive", "failed")]
)
def test_a_failed_evaluation_does_not_hide_a_regression(server, verdict, badge):
    facts = {"id": "a", "suite": "s", "created_at": 1, "models": [], "tasks": []}
    run = RunSummary(status="failed", verdict=verdict, **facts)
    server.client.store.put(runs.index_key(run), run.encode())
    assert re.findall(r'class="badge (\w+)', server.http.get("/evaluations").text) == [badge]


def test_a_schedule_shows_its_notes_and_on_request_all_its_runs(server, tmp_path):
    draft = editing.draft("n", "@daily", "UTC", write_suite(tmp_path), False)
    draft.notes = ["checkpoint-<3> is not whole."]
    draft.runs = [registry.Firing(id=f"n-{day}", due_at=day * 86_400) for day in range(7)]
    editing.add(server.client.store, draft, JobOptions())
    page = server.http.get("/schedules").text
    assert ("checkpoint-&lt;3&gt; is not whole." in page, page.count(">deleted<")) == (True, 5)
    link = re.search(r'href="([^"]*)">Show the last 7 runs', page)[1]
    assert server.http.get(f"/schedules{link}").text.count(">deleted<") == 7
