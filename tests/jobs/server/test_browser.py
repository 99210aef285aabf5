"""The dashboard in Chromium."""

import csv
import json
import re
import threading
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from zoneinfo import ZoneInfo

import pytest

from batchmill.jobs.schedules import registry
from batchmill.jobs.server import templates
from batchmill.jobs.server.dashboard import search
from testkit.browser import Tab, chromium
from testkit.handwork import answer_all
from testkit.populated import CUT_SHORT, LONG_ANSWER, LONG_PROMPT, MARKUP, populate
from testkit.serving import chat_lines, in_thread

PHONE = {"width": 390, "height": 700}
OFF_SCREEN = """() => [...document.body.querySelectorAll("*")]
    .filter(it => it.getBoundingClientRect().right > innerWidth + 1)
    .map(it => it.outerHTML.slice(0, 100))"""
SCROLLING = """() => [...document.body.querySelectorAll("*")]
    .filter(it => /auto|scroll/.test(getComputedStyle(it).overflow)).length"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module", params=["folder", "s3"])
def site(request, tmp_path_factory):
    """A server with a key, over a store with one of everything."""
    folder = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch:
        store = folder / "store"
        if request.param == "s3":
            s3 = request.getfixturevalue("s3")
            store = s3.new_store()
            for name, value in s3.env.items():
                patch.setenv(name, value)
        with in_thread(store, api_key="secret") as server:
            server.batch = populate(server, folder)
            yield server


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, as to open a tab costs more than most of them."""
    with Tab(browser, http_credentials={"username": "me", "password": "secret"}) as signed_in:
        yield signed_in


@pytest.fixture
def page(tab, site, monkeypatch):
    """At the first page. Whatever the test does, it stays on the server and changes nothing."""
    monkeypatch.setattr(templates, "REFRESH_SECONDS", 3600)

    def snapshot():
        return list(site.client.store.entries(""))

    before = snapshot()
    tab.problems.clear(), tab.requests.clear()
    tab.page.set_viewport_size({"width": 1280, "height": 900})
    tab.page.goto(site.url)
    yield tab.page
    assert tab.problems == []
    assert all(url.startswith((site.url, "data:")) for url in tab.requests)
    assert snapshot() == before


def follow(page, name, within=None):
    with page.expect_navigation():
        (within or page).get_by_role("link", name=name).first.click()
    assert page.locator("script, main img").count() == 0
    return page.inner_text("body")


def submit(page, label, text):
    with page.expect_navigation():
        page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
    return page.inner_text("body")


def download(page, name):
    with page.expect_download() as waiting:
        page.get_by_role("link", name=name).first.click()
    return waiting.value.path().read_bytes()


def lines(page):
    return [int(text.split()[1]) for text in page.locator(".exchange h3 a").all_inner_texts()]


def run_of(site, schedule):
    """The id of the schedule's run at a due time."""
    return registry.load(site.client.store, schedule).runs[-1].id


def test_the_first_page_shows_progress_speed_and_time_left(page):
    follow(page, "pause")
    cells = page.locator("tr", has_text="running").locator("td").all_inner_texts()
    job, status, progress, _, speed, left, _ = (cell.strip() for cell in cells)
    assert (status, progress, MARKUP in job) == ("in progress", "5 of 20 lines", True)
    assert 0 < float(speed) <= 5 / 60
    assert 30 < int(re.match(r"(\d+) min", left)[1]) <= 15 * 200 / 60
    assert "67 of 67 lines" in page.locator("tr", has_text="done").inner_text()
    assert page.locator("table").last.inner_text().count(MARKUP) == 2
    assert page.locator("meta[http-equiv=refresh]").count() == 0
    follow(page, "resume")
    assert page.locator("meta[http-equiv=refresh]").count() == 1


def test_failures_are_grouped_by_code_with_examples(page):
    assert MARKUP in follow(page, "done")
    group = page.locator("#invalid_json")
    assert "5 lines" in group.inner_text()
    assert re.findall(r"Line (\d+)\n", group.inner_text()) == ["61", "62", "63"]
    assert page.locator(".group .error", has_text="<script>").count() == 1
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

    submit(page, "From line", "44")
    assert "question 44" in page.locator(".exchange").first.inner_text()


def test_results_page_backwards_from_the_last(page, site):
    page.goto(f"{site.url}/jobs/choices/results")
    follow(page, "Last")
    assert (lines(page), page.locator("[rel=next]").count()) == (list(range(36, 61)), 0)
    follow(page, "Previous")
    assert lines(page) == list(range(11, 36))
    follow(page, "Previous")
    assert (lines(page), page.locator("[rel=prev]").count()) == (list(range(1, 11)), 0)
    follow(page, "Next")
    assert lines(page)[0] == 11


def test_a_line_is_found_by_its_custom_id(page, site):
    page.goto(f"{site.url}/jobs/done/results")
    assert "question 57" in submit(page, "custom_id", " r57 ")
    assert lines(page) == [57]
    submit(page, "custom_id", MARKUP)
    assert lines(page) == [1]
    assert "No line has this custom_id" in submit(page, "custom_id", "r5777")
    submit(page, "custom_id", "r30")
    assert page.locator(".matches a").all_inner_texts() == ["Line 30", "Line 67"]
    assert "duplicate_custom_id" in follow(page, "Line 67")


def test_results_are_filtered_to_those_cut_short(page, site, monkeypatch):
    page.goto(f"{site.url}/jobs/choices/results")
    assert "The search has stopped" not in follow(page, "Cut short")
    assert lines(page) == list(CUT_SHORT)
    assert "Guess 7" in page.locator(".exchange").first.inner_text()

    monkeypatch.setattr(search, "_SEARCH_SECONDS", 0)
    assert "The search has stopped at line 58 of 60" in submit(page, "From line", "57")
    assert lines(page) == []
    follow(page, "Continue the search")
    assert lines(page) == [58]


def test_a_long_line_is_read_to_its_end(page, site):
    page.goto(f"{site.url}/jobs/choices/results")
    shown = page.locator(".exchange").first.inner_text()
    assert ("What was it about?" in shown, "The end." in shown) == (True, False)
    follow(page, "more characters")
    assert page.locator(".text").all_inner_texts() == [LONG_PROMPT, LONG_ANSWER]
    assert page.evaluate(SCROLLING) == 0
    assert json.loads(download(page, "record.json")) == next(site.client.results("choices"))


def test_each_choice_has_its_number_and_finish_reason(page, site):
    page.goto(f"{site.url}/jobs/choices/results?from=3")
    first = page.locator(".exchange").first
    assert first.locator("h3 .badge").all_inner_texts() == ["7 stop", "1 length"]
    assert first.locator(".answer .text").all_inner_texts() == [f"Guess {n}" for n in (1, 2, 3, 4)]
    follow(page, "Show 4 more choices")
    assert page.locator(".choice h4").all_inner_texts() == [
        f"Choice {n} {'length' if n == 7 else 'stop'}" for n in range(1, 9)
    ]


def test_a_job_or_run_whose_every_line_failed_is_red(page, site):
    def badge(place):
        element = place.locator(".badge").first
        colour = element.evaluate("it => getComputedStyle(it).color")
        red, green, _ = map(int, re.findall(r"\d+", colour))
        return element.inner_text(), red > green

    job = run_of(site, "enrich")
    row = page.locator("tr", has=page.get_by_role("link", name=job, exact=True))
    assert site.client.status(job).status == "completed"
    assert badge(page.locator("tr", has_text="choices")) == ("completed", False)
    assert badge(row) == ("all failed", True)
    follow(page, "Schedules")
    assert badge(row) == ("all failed", True)
    assert "every line failed" in follow(page, job, within=row)
    assert badge(page.locator("h1")) == ("all failed", True)


def test_a_schedule_shows_missed_times_its_own_zone_and_its_runs_of_another_kind(page, site):
    follow(page, "Schedules")
    next_at = registry.load(site.client.store, "nightly").next_at
    day = datetime.fromtimestamp(next_at, ZoneInfo("Asia/Tokyo")).date()
    assert re.search(rf"Next in .* {day} 02:00 JST", page.locator("#nightly h3").inner_text())
    enrich = page.locator("#enrich")
    assert "4 due times passed with no run" in enrich.inner_text()
    assert "Missed 2 earlier due times" in enrich.inner_text()
    assert ("requests.jsonl" in enrich.inner_text(), enrich.locator("td a").count()) == (True, 2)
    assert "run failed" in follow(page, "enrich-", within=enrich)


def test_an_evaluation_and_its_job_lead_to_each_other_and_to_the_item_files(page, site):
    run = run_of(site, "nightly")
    assert "Report: regressed" in page.locator("tr", has_text=run).inner_text()
    follow(page, run)
    assert "regressed" in page.locator(".verdict").inner_text()
    assert "75.0%" in follow(page, "Open the report")
    stored = site.client.store.get(f"evaluations/{run}/items/main/double.json").data
    assert download(page, "items/main/double.json") == stored
    follow(page, "Job")
    assert page.url == f"{site.url}/jobs/{run}"


def test_a_judged_checkpoint_leads_to_both_its_jobs(page, site):
    waiting, scored = (run.id for run in registry.load(site.client.store, "training").runs)
    page.goto(f"{site.url}/jobs/{scored}-judge")
    assert "checkpoint-100" in page.locator(".verdict").inner_text()
    assert "helpfulness" in follow(page, "Open the report")
    follow(page, "Job")
    assert page.url == f"{site.url}/jobs/{scored}"

    page.goto(f"{site.url}/evaluations/{waiting}")
    assert page.get_by_role("link", name="Open the report").count() == 0
    follow(page, "Judge's job")
    assert page.url == f"{site.url}/jobs/{waiting}-judge"


def test_labels_vectors_and_rankings_are_shown_as_such(page, site):
    assert "embeddings, reranking" in page.locator("tr", has_text="kinds").inner_text()
    page.goto(f"{site.url}/jobs/kinds/results")
    labels, vector, ranking = page.locator(".exchange").all_inner_texts()
    assert re.search(rf"{re.escape(MARKUP)}\s+75", labels)
    assert "384" in vector and re.search(r"0\.9.*1\.23", ranking, re.DOTALL)


def test_no_link_is_broken_though_a_job_was_deleted(page, site):
    assert "Job deleted" in follow(page, "Evaluations")
    links = set()
    for path in ("evaluations", "evaluations/first", "schedules", "workers", ""):
        page.goto(f"{site.url}/{path}")
        links |= set(page.evaluate("[...document.links].map(link => link.href)"))
    assert f"{site.url}/evaluations/first/items/main/double.json" in links
    for link in links:
        reply = site.http.get(
            link, headers={"authorization": "Bearer secret"}, follow_redirects=True
        )
        assert reply.status_code == 200, link


def test_a_batch_shows_its_files_name_and_its_metadata(page, site):
    row = page.locator("tr", has_text=site.batch).inner_text()
    assert ("tickets <b>.jsonl" in row, "team: search" in row) == (True, True)
    assert re.search(r"Filename\s+tickets <b>.jsonl.*team\s+search", follow(page, site.batch), re.S)


def test_downloads_are_the_jobs_files(page, site):
    follow(page, "done")
    for name in ("output.jsonl", "errors.jsonl", "manifest.json"):
        assert download(page, name) == site.client.store.get(f"jobs/done/{name}").data
    rows = list(csv.DictReader(download(page, "results.csv").decode("utf-8-sig").splitlines()))
    assert (len(rows), rows[0]["answer"], rows[60]["error_code"]) == (67, MARKUP, "invalid_json")

    page.goto(f"{site.url}/jobs/running?live=0")
    so_far = [json.loads(line) for line in download(page, "output.jsonl").splitlines()]
    assert (len(so_far), so_far) == (5, list(site.client.results("running", partial=True)))


def test_workers_schedules_and_reports_are_a_click_away(page):
    assert re.search(r"mill-7.*busy.*<script>.*running", follow(page, "Workers"), re.DOTALL)
    assert re.search(r"nightly.*0 2 \* \* \*.*Next in", follow(page, "Schedules"), re.DOTALL)
    assert "double" in follow(page, "nightly-")
    assert "by the schedule nightly" in follow(page, "Evaluations")
    assert "75" in follow(page, "Report", within=page.locator("tr", has_text="regressed"))


def test_a_live_page_follows_its_job_to_the_end(browser, server, monkeypatch):
    monkeypatch.setattr(templates, "REFRESH_SECONDS", 1)
    job = server.create(chat_lines(2)).id
    with Tab(browser) as tab:
        tab.page.goto(f"{server.url}/jobs/{job}")
        answer_all(server.client, job)
        tab.page.locator("h1 .completed").wait_for()
        assert tab.page.locator("meta[http-equiv=refresh]").count() == 0


def test_nothing_lies_off_the_screen_of_a_phone(page, site):
    page.set_viewport_size(PHONE)
    run = run_of(site, "nightly")
    jobs = ["done", "running", run, "done/results", "done/failures", "choices/lines/3"]
    jobs += ["kinds/results", f"{run_of(site, 'training')}-judge"]
    for path in ("", "workers", "schedules", "evaluations", *(f"jobs/{it}" for it in jobs)):
        assert page.goto(f"{site.url}/{path}").ok
        assert (page.evaluate(OFF_SCREEN), page.evaluate(SCROLLING)) == ([], 0), path
    for report in (run_of(site, "training"), run):
        page.goto(f"{site.url}/evaluations/{report}")
        assert page.evaluate(OFF_SCREEN) == [], report
    flipped = page.locator(".flips td[data-label=Now]").first.bounding_box()
    assert 200 < flipped["width"] < PHONE["width"] - flipped["x"]


def test_a_reload_keeps_the_place_on_the_page(page, site, monkeypatch):
    page.set_viewport_size(PHONE)
    monkeypatch.setattr(templates, "REFRESH_SECONDS", 1)
    page.goto(site.url)
    page.evaluate("scrollTo(0, 600)")
    with page.expect_event("load"):
        monkeypatch.setattr(templates, "REFRESH_SECONDS", 3600)
    page.wait_for_function("() => scrollY == 600")


def test_the_page_that_asks_for_the_key_has_its_style(browser, site):
    with Tab(browser, http_credentials={"username": "me", "password": "wrong"}) as stranger:
        assert stranger.page.goto(site.url).status == 401
        assert "the key as the password" in stranger.page.inner_text("main")
        card, icon = stranger.page.locator(".card"), stranger.page.locator(".brand img")
        assert card.evaluate("it => getComputedStyle(it).borderRadius") == "10px"
        assert icon.evaluate("it => it.naturalWidth") > 0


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
