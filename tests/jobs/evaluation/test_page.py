import math
from itertools import pairwise

import pytest

from batchmill.jobs.evaluation.execution import each
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.evaluation.views import chart
from testkit.browser import Tab, chromium
from testkit.evaluating import (
    DOUBLING,
    answer_job,
    doubler,
    evaluate,
    stand_in_checkpoint,
    submit,
    tick,
    write_suite,
)

HOSTILE = "</td><script>alert(1)</script><img src=x onerror=alert(2)>{{ 7 * 7 }}\u202e" + "w" * 300
TWO_MODELS = DOUBLING + "[models.other]\nmodel = '<b>bold</b>'"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def opened(tab, client, run_id):
    url = f"file://{client.store.address}/{runs.folder_of(run_id)}{runs.PAGE}"
    tab.page.goto(url)
    assert (tab.problems, tab.requests) == ([], [url])
    assert not tab.overflows()
    return tab.page


def test_the_page_shows_scores_history_and_flips_and_text_stays_text(browser, client, tmp_path):
    suite = write_suite(tmp_path, TWO_MODELS)
    evaluate(client, suite), evaluate(client, suite)
    models = {"main": doubler(range(10), mistake=HOSTILE), "other": doubler(failing=[1])}
    report = evaluate(client, suite, lambda request: models[request["model"]](request))
    for width in (1280, 375):
        with Tab(browser, viewport={"width": width, "height": 900}) as tab:
            page = opened(tab, client, report.id)
            assert page.locator("h1").inner_text().split() == ["nightly", "regressed"]
            assert page.locator("#scores td").all_inner_texts()[1:] == [
                "75.0% 59.8% to 85.8%",
                "97.5% 87.1% to 99.6% 1 failed",
            ]
            heights = [dot.bounding_box()["y"] for dot in page.locator("g.series-0 circle").all()]
            assert heights[0] == heights[1] < heights[2]
            cells = page.locator("details[open] .flips td").all_inner_texts()
            assert cells[:5] == ["worse", "Twice 0 is", "0", " 0.", HOSTILE]
            assert page.locator("script, img").count() == 0


def test_a_checkpoints_page_charts_by_step_with_labels_apart(browser, client, tmp_path):
    text = DOUBLING.replace('model = "some/model"', "each = 'run/*'") + "limit = 10"
    plan = make_plan(load_suite(write_suite(tmp_path, text)))
    for step in (1000, 2000, 3000, 250_000, 1_000_000):
        stand_in_checkpoint(tmp_path / f"run/<b>step-{step}")
    for wrong, run_id in enumerate(
        each.submit(client, plan, each.survey(client.store, plan.suite))
    ):
        answer_job(client, run_id, doubler(range(5 - wrong)))
    tick(client)
    with Tab(browser, viewport={"width": 375, "height": 900}) as tab:
        page = opened(tab, client, run_id)
        assert all(it in page.locator("body").inner_text() for it in ("By step", "<b>step-1000000"))
        labels = page.locator("text.place")
        assert labels.all_text_contents() == ["1,000", "250,000", "1,000,000"]
        boxes = [label.bounding_box() for label in labels.all()]
        assert all(a["x"] + a["width"] < b["x"] for a, b in pairwise(boxes))
        assert page.locator("circle").count() == 5


def test_a_failed_run_has_a_page_that_says_why(browser, client, tmp_path):
    client.cancel(submit(client, write_suite(tmp_path, TWO_MODELS), "a"))
    tick(client)
    with Tab(browser) as tab:
        text = opened(tab, client, "a").locator("body").inner_text()
    assert all(words in text for words in ("run failed", "40 batch_cancelled", "<b>bold</b>"))
    assert "no answer to compare" in text


@pytest.mark.parametrize("low", [1.0, 7.3, 49_152.0, 1e130])
@pytest.mark.parametrize("width", [0, 3e-16, 1e-6])
def test_a_chart_of_all_but_equal_losses_has_levels_that_differ(low, width):
    levels = chart._round_levels(low, low * (1 + width), math.inf)
    assert len({f"{level:.4g}" for level in levels}) == len(levels) > 1
