import pytest

from batchmill.jobs.errors import UsageError
from batchmill.jobs.evaluation.reports import history, runs
from batchmill.jobs.evaluation.reports.comparison import MAX_FLIPS, compare_runs
from batchmill.jobs.evaluation.views.table import report_lines
from testkit.evaluating import DOUBLING, doubler, doubling_rows, evaluate, write_suite


@pytest.fixture
def run(client, tmp_path):
    def run(wrong=(), failing=(), text=DOUBLING, rows=None, **options):
        suite = write_suite(tmp_path / "suite", text, rows)
        return evaluate(client, suite, doubler(wrong, failing), **options)

    return run


def with_baseline(**keys):
    return (
        DOUBLING + "[baseline]\n" + "".join(f"{key} = {value!r}\n" for key, value in keys.items())
    )


def test_the_first_run_passes_with_nothing_to_compare(run):
    report = run(wrong=range(10))
    assert (report.status, report.verdict, report.comparisons) == ("completed", "pass", [])
    assert report.results[0].scores["accuracy"].value == 0.75


@pytest.mark.parametrize(
    ("wrong", "threshold", "verdict"),
    [
        ([0], 0, "pass"),
        ([], 0, "pass"),
        ([1], 0, "pass"),
        (range(4), 0.01, "inconclusive"),
        (range(9), 0.01, "regressed"),
        (range(9), 0.2, "pass"),
    ],
)
def test_a_regression_is_past_the_threshold_and_beyond_chance(run, wrong, threshold, verdict):
    run(wrong=[0])
    report = run(wrong, text=with_baseline(threshold=threshold))
    assert (report.verdict, bool(report.reasons)) == (verdict, verdict != "pass")


def test_a_task_may_have_its_own_threshold(run):
    run()
    assert run(range(9), text=DOUBLING + "threshold = 0.5").verdict == "pass"


def test_flipped_items_show_both_answers_and_the_worse_come_first(run):
    run(wrong=[1])
    (comparison,) = run(wrong=[7]).comparisons
    assert [(f.worse, f.prompt, f.expected, f.before, f.after) for f in comparison.flips] == [
        (True, "Twice 7 is", "14", " 14.", "-1"),
        (False, "Twice 1 is", "2", "-1", " 2."),
    ]


def test_a_long_list_of_flips_is_cut_and_counted(run):
    rows = doubling_rows(range(80))
    run(rows=rows)
    (comparison,) = run(range(80), rows=rows).comparisons
    assert (comparison.flipped, len(comparison.flips)) == (80, MAX_FLIPS)


@pytest.mark.parametrize(
    ("baseline", "expected"), [("previous", "c"), ("best", "b"), ("a", "a"), ("none", None)]
)
def test_the_baseline_is_the_one_that_the_suite_names(run, baseline, expected):
    for run_id, wrong in [("a", 9), ("b", 2), ("c", 5)]:
        run(range(wrong), run_id=run_id)
    run(failing=[3], run_id="unsound")
    comparisons = run(text=with_baseline(run=baseline)).comparisons
    assert [c.baseline_run for c in comparisons] == [expected] * bool(expected)


def test_the_best_run_outlives_the_history(run, client, monkeypatch):
    monkeypatch.setattr(history, "LATEST", 2)
    run(run_id="champion")
    for _ in range(4):
        report = run(range(8), text=with_baseline(run="best"))
    assert (report.comparisons[0].baseline_run, report.verdict) == ("champion", "regressed")
    assert len(history.read(client.store, "nightly")) == 3


def test_a_high_score_on_other_data_is_not_the_best(run):
    run(rows=doubling_rows(range(20, 60)))
    run(range(5), run_id="alike")
    assert run(text=with_baseline(run="best")).comparisons[0].baseline_run == "alike"


def test_a_baseline_that_was_removed_is_passed_over(run, client):
    run(run_id="a"), run(run_id="b")
    client.store.delete_folder(runs.folder_of("b"))
    assert run().comparisons[0].baseline_run == "a"


def test_a_named_baseline_must_exist_and_have_the_task(run, client):
    with pytest.raises(UsageError, match=r"baseline\.run"):
        run(text=with_baseline(run="a"))
    assert not list(client.jobs())
    run(text=DOUBLING.replace("double", "other"), run_id="a")
    assert run(text=with_baseline(run="a")).verdict == "inconclusive"


def test_models_of_one_run_are_compared(client, tmp_path):
    text = with_baseline(model="main") + "[models.small]\nmodel = 'some/model'\nquantize = 'int4'"
    models = {"main": doubler(), "small": doubler(range(10))}
    report = evaluate(client, write_suite(tmp_path, text), lambda body: models[body["model"]](body))
    assert [(c.model, c.baseline_model, c.verdict) for c in report.comparisons] == [
        ("small", "main", "regressed")
    ]


def two_models(first="", second=""):
    models = f"[models.a]\nmodel = 'x'\n{first}\n[models.b]\nmodel = 'y'\n{second}\n"
    return models + DOUBLING[DOUBLING.index("[tasks") :]


def test_a_model_that_pairs_with_none_of_the_history_is_inconclusive(run):
    run()
    report = run(range(30), text=two_models())
    assert (report.verdict, report.comparisons) == ("inconclusive", [])
    assert "only main. Keep a model's name, or set models.b.baseline" in report.reasons[1]
    assert run(text=two_models() + "[baseline]\nrun = 'none'").verdict == "pass"
    assert run(text=DOUBLING.replace("double", "renamed")).verdict == "inconclusive"


def test_a_new_task_or_a_history_of_failures_is_no_cause_for_doubt(run):
    run(failing=range(40))
    assert run().verdict == "pass"
    second = DOUBLING[DOUBLING.index("[tasks") :].replace("double", "again")
    assert run(text=DOUBLING + second).verdict == "pass"


def test_a_history_whose_reports_are_all_gone_is_inconclusive(run, client):
    client.store.delete_folder(runs.folder_of(run().id))
    assert run().verdict == "inconclusive"


def test_a_model_names_its_own_baseline_in_the_history_or_in_the_run(run, client):
    run(run_id="old")
    report = run(range(30), text=two_models("baseline = 'main'", "baseline = 'a'"), run_id="new")
    assert [(c.model, c.baseline_run, c.baseline_model, c.verdict) for c in report.comparisons] == [
        ("a", "old", "main", "regressed"),
        ("b", "new", "a", "pass"),
    ]
    assert len(report.reasons) == 1
    old, new = (runs.find(client.store, name) for name in ("old", "new"))
    assert compare_runs(old, new).verdict == "regressed"
    misspelt = "[models.c]\nmodel = 'x'\nbaseline = 'mian'" + DOUBLING[DOUBLING.index("\n[t") :]
    assert run(text=misspelt).verdict == "inconclusive"


def test_a_model_that_answered_nothing_shows_no_score(run):
    report = run(failing=range(40))
    assert report.results[0].scores == {"accuracy": None}
    assert "%" not in "".join(report_lines(report))


def test_a_gap_in_a_prompt_is_a_warning(run):
    rows = [row | {"hint": "" if row["n"] in (3, 7) else "So"} for row in doubling_rows(range(40))]
    report = run(rows=rows, text=DOUBLING.replace("Twice", "{{ hint }} Twice"))
    (warning,) = (line for line in report_lines(report) if line.startswith("Warning"))
    assert "hint" in warning
    assert "empty in 2 of 40 items, the first at data.jsonl, row 4" in warning
    assert report.verdict == "pass"


def test_failed_requests_stay_in_the_denominator_and_rule_out_a_pass(run):
    run()
    report = run(failing=range(10))
    (result,), (comparison,) = report.results, report.comparisons
    assert (result.items, result.failed, result.scores["accuracy"].value) == (40, 10, 0.75)
    assert (comparison.paired, comparison.unpaired) == (30, 10)
    assert report.verdict == "inconclusive"
    assert "10 of 40 requests failed. 10 out_of_memory" in report.reasons[0]
    assert run(failing=range(10), text=with_baseline(max_failed=0.25)).verdict == "pass"


@pytest.mark.parametrize(
    ("change", "flags", "paired"),
    [
        ({}, [], 40),
        ({"rows": [row | {"note": 1} for row in doubling_rows(range(40))[::-1]]}, [], 40),
        ({"rows": doubling_rows(range(5, 50))}, ["data"], 35),
        ({"text": DOUBLING + "limit = 30"}, ["data"], 30),
        ({"text": DOUBLING.replace("Twice", "Two times")}, ["prompt"], 40),
        ({"text": DOUBLING + "examples = [{ n = 1, answer = 2 }]"}, ["prompt"], 40),
        ({"text": DOUBLING.replace("Twice", "{{ row | length }}")}, ["prompt"], 40),
        ({"text": DOUBLING + "generation.max_tokens = 3"}, ["settings"], 40),
        ({"text": DOUBLING.replace("main", "renamed")}, [], 40),
        ({"revision": "second"}, ["model"], 40),
        ({"device": "H100"}, ["hardware"], 40),
        ({"isa": "avx512"}, ["hardware"], 40),
        ({"backend": "triton"}, ["backend"], 40),
        ({"fallbacks": ["attention"]}, ["backend"], 40),
    ],
)
def test_items_pair_by_content_and_what_changed_is_flagged(run, change, flags, paired):
    run()
    (comparison,) = run(**change).comparisons
    assert (list(comparison.flags), comparison.paired) == (flags, paired)


def test_items_still_pair_when_the_prompt_reads_another_column(run):
    rows = [row | {"hint": f"Hint {row['n']}."} for row in doubling_rows(range(40))]
    run(rows=rows)
    (comparison,) = run(rows=rows, text=DOUBLING.replace("Twice", "{{ hint }} Twice")).comparisons
    assert (list(comparison.flags), comparison.paired) == (["prompt"], 40)


@pytest.mark.parametrize("start", [30, 100])
def test_data_that_is_mostly_new_is_inconclusive(run, start):
    run()
    assert run(rows=doubling_rows(range(start, start + 40))).verdict == "inconclusive"


def test_other_tokenizers_are_compared_by_bits_per_byte_alone(client, tmp_path):
    def reader(tokens, nats):
        logprobs, offsets = [None, *[-nats / tokens] * tokens], [0, *[1] * tokens]
        return lambda _: {"logprobs": {"token_logprobs": logprobs, "text_offset": offsets}}

    suite = write_suite(tmp_path, DOUBLING.replace('"number"', '"perplexity"'))
    evaluate(client, suite, reader(tokens=8, nats=20))
    (comparison,) = evaluate(client, suite, reader(tokens=2, nats=19)).comparisons
    assert (list(comparison.metrics), comparison.verdict) == (["bits_per_byte"], "pass")
    assert comparison.metrics["bits_per_byte"].change.value == pytest.approx(-0.05)


def test_any_two_runs_can_be_compared(run, client):
    run(run_id="good"), run(range(9), run_id="bad")
    run(text=DOUBLING.replace("double", "other"), run_id="other")
    good, bad, other = (runs.find(client.store, name) for name in ("good", "bad", "other"))
    assert compare_runs(good, bad).verdict == "regressed"
    assert compare_runs(bad, good).verdict == "pass"
    assert compare_runs(good, bad, threshold=0.5).verdict == "pass"
    with pytest.raises(UsageError, match="no common task"):
        compare_runs(good, other)
    with pytest.raises(UsageError, match="only main"):
        compare_runs(good, bad, "tiny")
