import json
import math
import signal
import subprocess
import sys
from itertools import combinations

import pytest

from batchmill.jobs import BatchmillError
from testkit import echo
from testkit.evaluating import DOUBLING, command, doubler, evaluate, write_rows, write_suite
from testkit.fleet import cli
from testkit.forward import transformers_logits
from testkit.models import tiny_model
from testkit.services import eventually

REAL = (sys.executable, "-P", "-m", "batchmill.jobs.cli")
LIKELIHOODS = """
[models.tiny]
model = "model"

[tasks.pick]
scorer = "multiple_choice"
data = "data.jsonl"
prompt = "{{ question }} →"
shots = 1

[tasks.read]
scorer = "perplexity"
data = "data.jsonl"
prompt = "{{ question }}"

[tasks.shape]
scorer = "json_schema"
data = "data.jsonl"
limit = 3
prompt = "{{ question }}"
chat = true
schema = { type = "boolean" }
generation = { guided_choice = ["true", "false"] }
"""
ECHOING = """
[models.main]
model = "echo"

[tasks.first]
scorer = "regex"
data = "data.jsonl"
prompt = "{{ text }}"
pattern = "^first"
"""


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))


def test_likelihood_scores_are_those_of_transformers(tmp_path):
    from tokenizers import Tokenizer

    folder = tiny_model(tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def logprob(text, skipped=""):
        ids, start = tokenizer.encode(text).ids, max(len(tokenizer.encode(skipped).ids), 1)
        table = transformers_logits(folder, ids).float().log_softmax(-1)
        return table[list(range(start - 1, len(ids) - 1)), ids[start:]].sum().item(), len(ids) - 1

    options = [[f"é{n}", f"a{n % 3}", f"the{n}", "x" * (n + 2)] for n in range(6)]
    rows = [
        {"question": f"Q{n}: ça va?", "choices": choices, "answer": choices[n % 4]}
        for n, choices in enumerate(options)
    ]
    suite = write_suite(tmp_path, LIKELIHOODS, [*rows, {**rows[0], "question": "x" * 600}])
    done = cli("eval", suite, "--json", "--out", "out", command=REAL)
    assert done.returncode == 3, done.stderr
    pick, read, shape = json.loads(done.stdout)["results"]
    assert list(pick["failures"]) == list(read["failures"]) == ["context_length_exceeded"]
    assert shape["scores"]["accuracy"]["value"] == 1

    outcomes = json.loads((tmp_path / "out/items/tiny/pick.json").read_text())["items"]
    for row, outcome in zip(rows[1:], outcomes, strict=False):
        prompt = f"Q0: ça va? → é0\n\n{row['question']} →"
        sums = {text: logprob(f"{prompt} {text}", prompt)[0] for text in row["choices"]}
        raw, normalized = (
            max(sums, key=sums.get),
            max(sums, key=lambda text: sums[text] / len(text)),
        )
        assert outcome["answer"] in (raw, f"{raw} (normalized: {normalized})")
        assert outcome["measures"]["accuracy_normalized"][0] == (normalized == row["answer"])

    total, tokens = map(sum, zip(*(logprob(row["question"]) for row in rows), strict=True))
    scored_bytes = sum(len(row["question"].encode()) - 1 for row in rows)
    assert [score["value"] for score in read["scores"].values()] == pytest.approx(
        [math.exp(-total / tokens), -total / math.log(2) / scored_bytes], rel=1e-4
    )


def test_a_local_run_resumes_and_the_next_one_loads_the_model_afresh(tmp_path):
    rows = [{"text": f"item {n}"} for n in range(9)] + [{"text": "!gate open"}]
    suite = write_suite(tmp_path, ECHOING, rows)
    with subprocess.Popen([*echo.COMMAND, "eval", suite], stderr=subprocess.PIPE) as first:
        eventually(lambda: list(tmp_path.glob("cache/**/records/0*")), what="a checkpoint")
        first.send_signal(signal.SIGINT)
        assert b"resumes" in first.communicate()[1]
    (tmp_path / "open").touch()
    (tmp_path / "revision").write_text("second")
    resumed, changed = cli("eval", suite), cli("eval", suite)
    assert (resumed.returncode, changed.returncode) == (0, 4)
    assert "100.0% to 0.0%" in changed.stdout
    assert "The model changed from echo (first, float32) to echo (second" in changed.stdout


def test_a_model_that_cannot_load_fails_the_run_and_calls_the_webhook(hooked, tmp_path):
    text = ECHOING + "[models.gone]\nmodel = 'missing'"
    done = cli("eval", write_suite(tmp_path, text, [{"text": "a"}]))
    assert done.returncode == 1
    assert "models.gone.model: There is no model 'missing'" in done.stdout
    assert "100.0%" in done.stdout
    assert [event["type"] for event in hooked.events] == ["evaluation.failed"]


def test_a_local_run_that_is_killed_while_judging_keeps_its_answers(tmp_path):
    text = ECHOING.replace('"regex"', '"judge"').split("pattern")[0]
    text += "judge = { model = 'echo', prompt = '{{ gate }} {{ output }}' }"
    rows = [{"text": "a", "gate": "b"}, {"text": "c", "gate": "!gate open"}]
    suite = write_suite(tmp_path, text, rows)
    with subprocess.Popen([*echo.COMMAND, "eval", suite]) as first:
        try:
            eventually(lambda: list(tmp_path.glob("cache/*/*.judge/**/records/0*")), what="a grade")
            with pytest.raises(BatchmillError, match="Another `batchmill eval` is running"):
                command("eval", suite)
        finally:
            first.kill()
    (tmp_path / "open").touch()
    (tmp_path / "revision").write_text("second")
    report = json.loads(cli("eval", suite, "--json").stdout)
    used = report["models"]["main"]["provenance"] + report["judges"]["first"]["provenance"]
    assert [(origin["revision"], origin["lines"]) for origin in used] == [("first", 2)] * 2
    assert report["results"][0]["scores"]["accuracy"]["value"] == 1


def test_a_judge_that_cannot_load_fails_the_run_and_leaves_the_other_scores(tmp_path):
    judged = """
        [tasks.taste]
        scorer = "judge"
        data = "data.jsonl"
        prompt = "{{ text }}"
        judge = { model = "missing", prompt = "{{ output }}" }
    """
    done = cli("eval", write_suite(tmp_path, ECHOING + judged, [{"text": "a"}]), "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert report["reasons"][0].startswith("tasks.taste.judge.model: There is no model 'missing'")
    assert [bool(result["scores"]["accuracy"]) for result in report["results"]] == [True, False]
    assert not list(tmp_path.glob("cache/evaluations/*/"))


@pytest.mark.slow
def test_a_judge_grades_each_sample_as_transformers_would(tmp_path):
    from transformers import AutoTokenizer

    tiny_model(tmp_path / "model")
    judge = tiny_model(tmp_path / "judge", seed=1)
    tokenizer = AutoTokenizer.from_pretrained(judge)

    def loglikelihood(output, label):
        turn = [{"role": "user", "content": f"Fine? {output}"}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        ids = [*tokenizer.encode(text + label, add_special_tokens=False), tokenizer.eos_token_id]
        table = transformers_logits(judge, ids).double().log_softmax(-1)
        return table[list(range(len(ids) - 1)), ids[1:]].sum().item()

    text = DOUBLING.replace("some/model", "model").replace('"number"', '"judge"') + (
        "limit = 8\nsamples = 4\npass_at = [1, 2]\ngeneration.max_tokens = 6\n"
        "judge = { model = 'judge', prompt = 'Fine? {{ output }}', labels = ['n', 'y'] }"
    )
    done = cli("eval", write_suite(tmp_path, text), "--json", "--out", "out", command=REAL)
    assert done.returncode == 0, done.stderr
    accepted = []
    for item in json.loads((tmp_path / "out/items/main/double.json").read_text())["items"]:
        assert len({sample["text"] for sample in item["samples"]}) > 1
        odds = [
            loglikelihood(it["text"], "y") - loglikelihood(it["text"], "n")
            for it in item["samples"]
        ]
        chances = [sample["label_probabilities"]["y"] for sample in item["samples"]]
        assert chances == pytest.approx([1 / (1 + math.exp(-each)) for each in odds], abs=1e-3)
        accepted.append([each < 0 for each in odds])
    for k, score in enumerate(json.loads(done.stdout)["results"][0]["scores"].values(), 1):
        draws = [any(draw) for item in accepted for draw in combinations(item, k)]
        assert 0 < score["value"] == pytest.approx(sum(draws) / len(draws))
        assert score["value"] < 1


def test_a_queued_run_is_finished_by_a_worker_or_waited_for(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", "store")
    suite = write_suite(tmp_path, ECHOING, [{"text": "a"}])
    unattended = command("eval", suite, "--submit").stdout.strip()
    with subprocess.Popen([*echo.COMMAND, "worker"]) as worker:
        try:
            eventually((tmp_path / "store/evaluations" / unattended / "report.html").exists)
            waited = command("eval", suite, "--submit", "--wait", "--json", "--id", "second")
        finally:
            worker.terminate()
    report = json.loads(waited.stdout)
    assert (waited.exit_code, report["job"]) == (0, "second")
    assert report["comparisons"][0]["baseline_run"] == unattended


def test_a_mistake_stops_it_before_anything_is_stored(tmp_path):
    write_rows(tmp_path / "other.jsonl", [{"m": 1}])
    done = cli("eval", write_suite(tmp_path, DOUBLING.replace("data.jsonl", "other.jsonl")))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "tasks.double.prompt" in done.stderr
    assert not (tmp_path / "batchmill-store").exists()


def test_report_and_compare_take_ids_and_folders(client, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", client.store.address)
    suite = write_suite(tmp_path)
    evaluate(client, suite, run_id="good")
    evaluate(client, suite, doubler(range(9), mistake="\x1b[Jno"), run_id="bad", isa="avx2")
    assert [run["id"] for run in json.loads(command("report", "--json").stdout)] == ["bad", "good"]
    assert command("report", "good", "--out", "copy").exit_code == 0
    assert "77.5% (62.5% to 87.7%)" in command("report", "bad", "--wait").stdout

    compared = command("compare", "copy/report.json", "bad:main")
    assert compared.exit_code == 4
    assert all(
        text in compared.stdout for text in ("9 worse", "p = 0.004", "hardware changed", "[Jno")
    )
    assert "\x1b" not in compared.stdout
    assert json.loads(command("compare", "bad", "copy", "--json").stdout)["verdict"] == "pass"
