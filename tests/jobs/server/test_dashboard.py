"""What the pages find in jobs that are large, unfinished or odd."""

import csv
import re
import time

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.reports.report import RunSummary
from batchmill.jobs.server.dashboard import browse
from batchmill.jobs.server.progress import JobStats
from batchmill.jobs.server.templates import duration
from batchmill.jobs.state import catalog
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.state.job import JobState
from batchmill.jobs.submit import sharding
from testkit.fleet import prompts
from testkit.handwork import answer, answer_all, claim


def shown(server, path):
    """The prompt of each line on the page, and the link to the next page."""
    reply = server.http.get(path)
    assert reply.status_code == 200
    found = {}
    for article in reply.text.split("<article")[1:]:
        prompt = re.search(r"topic \d+ question (\d+)", article)
        found[int(re.search(r"Line (\d+)", article)[1])] = prompt and int(prompt[1])
    link = re.search(r'rel="next" href="([^"]*)"', reply.text)
    return found, link and link[1].replace("&amp;", "&")


def test_any_page_of_a_job_with_many_sections_has_its_own_prompts(server, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 40)
    monkeypatch.setattr(browse, "_NEAR_BYTES", 500)
    lines = [
        "" if 50 < line <= 140 else "{no" if line % 10 == 0 else request
        for line, request in enumerate(prompts(400), start=1)
    ]
    job = answer_all(server.client, server.client.submit(lines, options=JobOptions(shard_size=20)))
    good = [line for line, request in enumerate(lines, start=1) if isinstance(request, dict)]

    for start in (1, 2, 39, 100, 141, 255, 380, 399, 400, 10**30):
        expected = [line for line in good if line >= start]
        found, link = shown(server, f"/jobs/{job}/results?from={start}")
        assert found == {line: line for line in expected[:25]}
        assert link == (f"?from={expected[25]}" if expected[25:] else None)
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
    assert JobStats.read(client, again).seconds_left is None

    answer(lease, lease.unrecorded_lines()[:1])
    progress = JobStats.read(client, again)
    assert progress.tokens_per_second == pytest.approx(1e-6, rel=0.01)
    assert progress.seconds_left == pytest.approx(3e6, rel=0.01)
    done = {record["line"]: record["line"] for record in client.results(again, partial=True)}
    assert (len(done), shown(server, f"/jobs/{again}/results")[0]) == (5, done)
    examples = shown(server, f"/jobs/{job}")[0]
    assert (len(examples), list(examples)) == (3, list(examples.values()))
    assert "4 of 8 lines, 4 not run" in server.http.get("/").text


def test_a_search_that_runs_out_of_time_goes_on_from_where_it_stopped(server, monkeypatch):
    monkeypatch.setattr(browse, "_SEARCH_SECONDS", 0)
    job = server.client.submit(["{no", "{no", "{no", {"model": "echo"}])
    found, link = {}, "?code=invalid_request"
    for _ in range(4):
        some, link = shown(server, f"/jobs/{job}/failures{link}")
        found |= some
    assert (list(found), link) == ([4], None)


def test_reading_a_running_job_survives_its_end(server, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 4)
    client = server.client
    job = client.submit(prompts(8))
    for shard in (0, 1):
        lease = claim(client, job, shard)
        answer(lease, lease.unrecorded_lines())
    texts = browse.texts(client, client.status(job), "output.jsonl")
    first = next(texts)
    answer_all(client, job)
    assert b"".join([first, *texts]) == client.store.get(f"jobs/{job}/output.jsonl").data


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
