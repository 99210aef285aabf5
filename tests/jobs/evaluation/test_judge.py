"""A judge grades the answers in a second job, which survives whatever the first does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy import stats

from batchmill.jobs import Client, JobConflict, records
from batchmill.jobs.evaluation import ACTIVE, unfinished
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.execution.waiting import waiting_reasons
from batchmill.jobs.evaluation.reports import runs
from testkit.crashes import Crash, crash_at_write
from testkit.evaluating import (
    DOUBLING,
    answer_job,
    assemble,
    doubler,
    doubling_rows,
    submit,
    tick,
    write_suite,
)

PLAIN = DOUBLING[DOUBLING.index("[tasks") :].replace("double", "plain")
JUDGED = DOUBLING.replace('"number"', '"judge"') + (
    'judge = { model = "big/judge", prompt = "{{ prompt }}|{{ output }}|{{ answer }}" }\n'
)


def grade(label):
    chances = {name: 0.75 if name == label else 0.25 for name in ("yes", "no")}
    return {"message": {"content": label}, "label_probabilities": chances}


def fair(request):
    assert request["labels"] == ["yes", "no"]
    _, output, answer = request["messages"][0]["content"].split("|")
    return grade("yes" if output.strip(" .") == answer else "no")


@pytest.fixture
def answered(client, tmp_path):
    """Starts a run, and answers its first job."""

    def start(reply=None, text=JUDGED, rows=None, run_id=None):
        run_id = submit(client, write_suite(tmp_path / "suite", text, rows), run_id)
        answer_job(client, run_id, reply or doubler())
        return run_id

    return start


def judged(client, run_id, judge=fair, **provenance):
    assert not tick(client)["evaluated"]
    answer_job(client, queued.judge_job_id(run_id), judge, **provenance)
    assert tick(client)["evaluated"]
    return runs.report(client.store, run_id)


def test_the_judges_labels_get_an_interval_and_a_paired_test(client, answered):
    judged(client, answered(doubler(range(2)), JUDGED + PLAIN))
    run_id = answered(doubler(range(1, 12)), JUDGED + PLAIN, run_id="x" * 128)
    report = judged(client, run_id, revision="second")
    graded, plain = report.results
    expected = stats.binomtest(29, 40).proportion_ci(method="wilson")
    assert graded.scores == plain.scores
    assert (graded.scores["accuracy"].low, graded.scores["accuracy"].high) == pytest.approx(
        expected
    )
    first, second = report.comparisons
    assert first.metrics["accuracy"].p_value == pytest.approx(stats.binomtest(1, 11).pvalue)
    assert (report.verdict, list(first.flags), second.flags) == ("regressed", ["judge"], {})
    assert first.flips[0].after == "-1\n(judged: no)"

    manifest = client.status(queued.judge_job_id(run_id))
    assert (manifest.models, manifest.request_counts.total) == (["big/judge"], 40)
    (sample,) = runs.find(client.store, run_id).outcomes("main", "double")[1].samples
    assert (sample.label, sample.label_probabilities) == ("no", {"yes": 0.25, "no": 0.75})


def test_every_sample_is_graded_unless_it_ended_while_thinking(client, answered):
    def sampler(request):
        thinking = {"text": "", "incomplete_reasoning": True, "finish_reason": "length"}
        return [thinking, "", "{{ 7 * 7 }}", doubler()(request)]

    asked = []
    run_id = answered(sampler, JUDGED + "samples = 4\npass_at = [1, 2]", doubling_rows([3]))
    (result,) = judged(client, run_id, lambda it: asked.append(it) or fair(it)).results
    assert sorted(it["messages"][0]["content"] for it in asked) == [
        f"Twice 3 is|{output}|6" for output in (" 6.", "{{ 7 * 7 }}", "")
    ]
    assert ([it.value for it in result.scores.values()], result.truncated) == ([0.25, 0.5], 1)


def test_a_scale_of_labels_and_a_column_called_output(client, answered):
    text = JUDGED.split("judge =")[0] + (
        "[tasks.double.judge]\nmodel = 'm'\nchat = false\nlabels = [1, 2, 3]\naccept = [2, 3]\n"
        "prompt = '{{ output }}, not {{ row[\"output\"] }}'"
    )

    def judge(request):
        assert (request["prompt"][:-1], request["labels"]) == ("-1, not ", ["1", "2", "3"])
        return {"text": request["prompt"][-1], "label_probabilities": {}}

    rows = [{"n": n, "output": score} for n, score in enumerate([1, 2, 3, 3])]
    report = judged(client, answered(doubler(range(4)), text, rows), judge)
    assert report.results[0].scores["accuracy"].value == 0.75


def test_the_judge_reads_the_cells_of_a_parquet_file(client, answered, tmp_path):
    import pandas as pd

    frame = pd.DataFrame(doubling_rows(range(4))).assign(day=pd.Timestamp("2020-01-31"))
    frame.to_parquet(tmp_path / "data.parquet")
    text = JUDGED.replace("data.jsonl", "../data.parquet").replace("prompt }}", "row.day }}")
    asked = []
    report = judged(client, answered(doubler([0]), text), lambda it: asked.append(it) or fair(it))
    assert {it["messages"][0]["content"][:10] for it in asked} == {"2020-01-31"}
    assert report.results[0].scores["accuracy"].value == 0.75


def test_a_failure_of_either_model_or_of_the_template_is_the_items(client, answered):
    def judge(request):
        is_long = request["messages"][0]["content"].startswith("Twice 1 ")
        return records.Problem("context_length_exceeded", "Too long.") if is_long else fair(request)

    text = JUDGED.replace("{{ output }}", "{{ output.split()[-1] }}")
    report = judged(client, answered(doubler([2], failing=[0], mistake=""), text), judge)
    (result,) = report.results
    assert {code: failure.count for code, failure in result.failures.items()} == dict.fromkeys(
        ["out_of_memory", "judge_context_length_exceeded", "judge_invalid_request"], 1
    )
    assert (result.scores["accuracy"].value, report.verdict) == (37 / 40, "inconclusive")


@pytest.mark.parametrize(("action", "words"), [("cancel", "cancelled"), ("delete", "deleted")])
def test_a_judges_job_that_is_cut_off_fails_the_run(client, answered, action, words):
    run_id = answered()
    assemble(client, run_id)
    assert "judge's has yet to be submitted" in waiting_reasons(client, [run_id])[run_id]
    tick(client)
    assert f"{run_id}-judge: No worker" in waiting_reasons(client, [run_id])[run_id]
    getattr(client, action)(f"{run_id}-judge")
    tick(client)
    report = runs.report(client.store, run_id)
    assert report.outcome == "failed"
    assert report.reasons[0].startswith(f"Its judge's job was {words}")
    assert not any(result.scores["accuracy"] for result in report.results)


def test_with_nothing_to_grade_there_is_no_second_job(client, answered, tmp_path):
    run_ids = [answered(doubler(failing=range(40))), submit(client, write_suite(tmp_path, JUDGED))]
    client.cancel(run_ids[1])
    assert tick(client)["evaluated"] == len(list(client.jobs())) == 2
    assert {runs.report(client.store, run_id).outcome for run_id in run_ids} == {"failed"}


def test_another_job_is_not_taken_for_the_judges(client, answered):
    answered(run_id="late")
    for job_id in ("late-judge", "early-judge"):
        client.submit([{"model": "m", "prompt": "x"}], id=job_id)
    with pytest.raises(JobConflict, match="early-judge"):
        answered(run_id="early")
    tick(client)
    assert "exists already" in runs.report(client.store, "late").reasons[0]


def test_a_tick_that_dies_anywhere_between_the_jobs_costs_nothing(client, answered):
    for writes in range(99):
        run_id = answered(rows=doubling_rows(range(3)))
        assemble(client, run_id)
        try:
            with crash_at_write(client.store, writes):
                queued.finish(client, run_id)
            break
        except Crash:
            assert judged(client, run_id).results[0].scores["accuracy"].value == 1
    assert writes > 5


def test_ticks_at_once_and_a_damaged_entry_make_one_second_job(client, answered):
    run_id = answered()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: tick(Client(client.store.address)), range(4)))
    tick(client)
    client.store.put(ACTIVE + run_id, b"damaged")
    assert judged(client, run_id).verdict == "pass"
    assert (len(list(client.jobs())), unfinished(client.store)) == (2, [])
