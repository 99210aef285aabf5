"""The dashboard in Chromium."""

import csv
import json
import re
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.schedules import editing, registry
from batchmill.jobs.server import templates
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.state.job import JobState
from batchmill.jobs.tick import Tick
from testkit.browser import Tab, chromium
from testkit.evaluating import answer_job, doubler, write_suite
from testkit.fleet import prompts
from testkit.handwork import answer, answer_all, claim
from testkit.serving import chat_lines, in_thread

MARKUP = '</div><script>alert(1)</script><img src=x onerror="alert(2)">{{ 7*7 }}&amp;'


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A key, and a store with one of everything, in which users' text is markup."""
    folder = tmp_path_factory.mktemp("site")
    with in_thread(folder / "store", api_key="secret") as server:
        client = server.client
        requests = prompts(60, special={1: MARKUP + "x" * 300})
        requests[0]["custom_id"] = MARKUP
        broken = [*["{no"] * 5, {"model": "echo", "prompt": "hi", MARKUP: 1}]
        options = JobOptions(metadata={MARKUP[:60]: MARKUP})
        answer_all(client, client.submit(requests + broken, id="done", options=options), MARKUP)

        nightly = editing.draft("nightly", "0 2 * * *", "UTC", write_suite(folder), False)
        editing.add(client.store, nightly, JobOptions())
        registry.update(
            client.store, "nightly", lambda entry: setattr(entry, "next_at", time.time() - 86_400)
        )
        Tick(client).run()
        run = registry.load(client.store, "nightly").runs[0]
        answer_job(client, run.id, doubler(wrong=range(10), mistake=MARKUP))
        Tick(client).run()

        lease = claim(client, client.submit(prompts(20, MARKUP), id="running"), seconds=3600)
        JobState.update(
            client.store,
            lease.job.state_key,
            lambda state: setattr(state, "started_at", time.time() - 60),
        )
        answer(lease, lease.unrecorded_lines()[:5])
        now = time.time()
        worker = WorkerInfo(
            name="mill-7",
            queue="default",
            model=MARKUP,
            device="cpu",
            started_at=now,
            seen_at=now,
            until=now + 3600,
            jobs=["running"],
            shards=1,
            lines=5,
            completion_tokens=5,
        )
        client.store.put(worker.key, worker.encode())
        dead_letters.set_aside(client.store, "token", now, MARKUP, MARKUP, b"")
        yield server


@pytest.fixture
def page(browser, site, monkeypatch):
    """Signed in. Whatever the test does, it stays on the server and changes nothing."""
    monkeypatch.setattr(templates, "REFRESH_SECONDS", 3600)

    def snapshot():
        return list(site.client.store.entries(""))

    before = snapshot()
    with Tab(browser, http_credentials={"username": "me", "password": "secret"}) as tab:
        tab.page.goto(site.url)
        yield tab.page
        assert tab.problems == []
        assert all(url.startswith((site.url, "data:")) for url in tab.requests)
    assert snapshot() == before


def follow(page, name):
    page.get_by_role("link", name=name).first.click()
    page.wait_for_load_state()
    assert page.locator("script, main img").count() == 0
    return page.inner_text("body")


def test_the_first_page_shows_progress_speed_and_time_left(page):
    follow(page, "pause")
    cells = page.locator("tr", has_text="running").locator("td").all_inner_texts()
    job, status, progress, _, speed, left, _ = (cell.strip() for cell in cells)
    assert (status, progress, MARKUP in job) == ("in progress", "5 of 20 lines", True)
    assert 0 < float(speed) <= 5 / 60
    assert int(re.match(r"(\d+) min", left)[1]) >= 3
    assert "66 of 66 lines" in page.locator("tr", has_text="done").inner_text()
    assert page.locator("table").last.inner_text().count(MARKUP) == 2
    assert page.locator("meta[http-equiv=refresh]").count() == 0
    follow(page, "resume")
    assert page.locator("meta[http-equiv=refresh]").count() == 1


def test_failures_are_grouped_by_code_with_examples(page):
    assert MARKUP in follow(page, "done")
    group = page.locator("#invalid_json")
    assert "5 lines" in group.inner_text()
    assert re.findall(r"Line (\d+)\n", group.inner_text()) == ["61", "62", "63"]
    assert "<script>" in page.locator(".group").last.inner_text()
    follow(page, "See all")
    assert page.locator(".exchange").count() == 5


def test_results_page_through_and_prompts_and_answers_stay_text(page):
    follow(page, "done")
    follow(page, "Results")
    first = page.locator(".exchange").first
    assert first.locator(".text").all_inner_texts() == [MARKUP + "x" * 300, MARKUP]
    ids = page.locator(".exchange .id").all_inner_texts()
    while page.locator("[rel=next]").count():
        follow(page, "Next")
        ids += page.locator(".exchange .id").all_inner_texts()
    assert ids == [MARKUP, *(f"r{line}" for line in range(2, 61))]

    page.get_by_label("From line").fill("44")
    page.get_by_role("button", name="Go").click()
    page.wait_for_url("**from=44")
    assert "question 44" in page.locator(".exchange").first.inner_text()


def test_downloads_are_the_jobs_files(page, site):
    def download(name):
        with page.expect_download() as waiting:
            page.get_by_role("link", name=name).click()
        return waiting.value.path().read_bytes()

    follow(page, "done")
    for name in ("output.jsonl", "errors.jsonl", "manifest.json"):
        assert download(name) == site.client.store.get(f"jobs/done/{name}").data
    rows = list(csv.DictReader(download("results.csv").decode("utf-8-sig").splitlines()))
    assert (len(rows), rows[0]["answer"], rows[60]["error_code"]) == (66, MARKUP, "invalid_json")

    page.goto(f"{site.url}/jobs/running?live=0")
    so_far = [json.loads(line) for line in download("output.jsonl").splitlines()]
    assert (len(so_far), so_far) == (5, list(site.client.results("running", partial=True)))


def test_workers_schedules_and_reports_are_a_click_away(page):
    assert re.search(r"mill-7.*busy.*<script>.*running", follow(page, "Workers"), re.DOTALL)
    assert re.search(r"nightly.*0 2 \* \* \*.*Next in", follow(page, "Schedules"), re.DOTALL)
    assert "double" in follow(page, "nightly-")
    assert "by the schedule nightly" in follow(page, "Evaluations")
    assert "75" in follow(page, "Report")


def test_a_live_page_follows_its_job_to_the_end(browser, server, monkeypatch):
    monkeypatch.setattr(templates, "REFRESH_SECONDS", 1)
    job = server.create(chat_lines(2)).id
    with Tab(browser) as tab:
        tab.page.goto(f"{server.url}/jobs/{job}")
        answer_all(server.client, job)
        tab.page.locator("h1 .completed").wait_for()
        assert tab.page.locator("meta[http-equiv=refresh]").count() == 0


def test_no_page_scrolls_sideways_on_a_phone(browser, site):
    phone = {"viewport": {"width": 375, "height": 700}}
    with Tab(browser, extra_http_headers={"authorization": "Bearer secret"}, **phone) as tab:
        for path in ("", "jobs/done", "jobs/done/results", "workers", "schedules", "evaluations"):
            assert tab.page.goto(f"{site.url}/{path}?live=0").ok
            assert not tab.overflows(), path


def test_another_site_can_neither_read_nor_change_anything(browser, server, tmp_path):
    job = server.create(chat_lines(1)).id
    (tmp_path / "index.html").write_text(
        f'<iframe src="{server.url}/jobs/{job}"></iframe>'
        f'<form method="post" action="{server.url}/v1/batches/{job}/cancel"><button>Win</button>'
    )
    script = """async ([url, job]) => {
        const form = new FormData();
        form.append("purpose", "batch");
        form.append("file", new Blob(["{}"]), "theirs.jsonl");
        const blind = {method: "POST", mode: "no-cors"};
        return (await Promise.allSettled([
            fetch(`${url}/v1/batches`),
            fetch(`${url}/v1/files`, {...blind, body: form}),
            fetch(`${url}/v1/batches/${job}/cancel`, blind),
        ]))[0].status;
    }"""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, Tab(browser) as tab:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        for host in ("localhost", "127.0.0.1"):  # another site, and another port of this one
            tab.page.goto(f"http://{host}:{other.server_port}/")
            assert job not in tab.page.frames[1].content()
            assert tab.page.evaluate(script, [server.url, job]) == "rejected"
            with tab.page.expect_response("**/cancel") as waiting:
                tab.page.get_by_role("button").click()
            assert waiting.value.status == 403
        other.shutdown()

    refused = 'requests_total{method="POST",route="other",status="403"} 6.0'
    assert refused in server.http.get("/metrics").text
    assert server.client.status(job).status == "in_progress"
    assert len(server.api.files.list().data) == 1
