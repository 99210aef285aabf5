import gzip
import json

import pytest

from batchmill.jobs.errors import BatchmillError, UsageError
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from testkit.evaluating import DOUBLING, command, doubling_rows, write_rows, write_suite
from testkit.needs import ROOT

CHOOSING = DOUBLING.replace('"number"', '"multiple_choice"')
WATCHING = DOUBLING.replace('model = "some/model"', "each = 'run/checkpoint-*'")
JUDGED = DOUBLING.replace('"number"', '"judge"')
JUDGE = JUDGED + "judge.model = 'big'\njudge.prompt = 'Is {{ output }} right?'\n"
SHAPED = DOUBLING.replace('"number"', '"json_schema"')


def plan_of(folder, text=DOUBLING, rows=None):
    return make_plan(load_suite(write_suite(folder, text, rows)))


@pytest.mark.parametrize(
    ("text", "key", "hint"),
    [
        (DOUBLING.replace("prompt", "promt"), "tasks.double.promt", "Did you mean 'prompt'?"),
        (DOUBLING.replace('"number"', '"bleu"'), "tasks.double.scorer", "exact_match"),
        (DOUBLING.replace('scorer = "number"', ""), "tasks.double.scorer", "perplexity"),
        (DOUBLING.replace("data.jsonl", "gone.jsonl"), "tasks.double.data", "does not exist"),
        (DOUBLING.replace("{{ n }}", "{{ n"), "tasks.double.prompt", "not a valid template"),
        (DOUBLING.replace("{{ n }}", "{n}"), "tasks.double.prompt", "no column"),
        (DOUBLING.replace("{{ n }}", "{{ m }}"), "tasks.double.prompt", "row 1"),
        (DOUBLING.replace("{{ n }}", "{{ n.__class__.__mro__ }}"), "tasks.double.prompt", "unsafe"),
        (DOUBLING + 'answer = "none"', "tasks.double.answer", "no number"),
        (DOUBLING + 'answer = "{{ n }},5"', "tasks.double.answer", "unclear"),
        (DOUBLING + 'answer = "({{ n }})"', "tasks.double.answer", "unclear"),
        (DOUBLING + 'pattern = "("', "tasks.double.pattern", "regular expression"),
        (DOUBLING + "shots = 41", "tasks.double.shots", "only 40"),
        (DOUBLING + "shots = 40", "tasks.double.data", "no rows but the examples"),
        (DOUBLING + "limit = 0", "tasks.double.limit", "not 0"),
        (DOUBLING + "examples = 3", "tasks.double.examples", "not 3"),
        (DOUBLING + "generation.temperature = 9", "tasks.double.generation.temperature", "9"),
        (DOUBLING + "generation.max_token = 9", "tasks.double.generation.max_token", "max_tokens"),
        (DOUBLING + "generation.n = 2", "tasks.double.generation", "'samples'"),
        (DOUBLING + "samples = 129", "tasks.double.samples", "128"),
        (DOUBLING + "samples = 4\npass_at = [1, 5]", "tasks.double.pass_at", "at least 5"),
        (DOUBLING + "pass_at = 2", "tasks.double.pass_at", "at least 2"),
        (DOUBLING + "samples = 2\npass_at = []", "tasks.double.pass_at", "empty"),
        (DOUBLING + "samples = 2\ngeneration.temperature = 0", "tasks.double.samples", "same"),
        (CHOOSING + "samples = 2", "tasks.double.samples", "no such key"),
        (JUDGED, "tasks.double.judge", "required"),
        (JUDGED + "judge = 'big'", "tasks.double.judge", "[tasks.double.judge]"),
        (JUDGED + "judge.prompt = 'x'", "tasks.double.judge.model", "required"),
        (JUDGE + "judge.lables = []", "tasks.double.judge.lables", "Did you mean 'labels'?"),
        (JUDGE + "judge.labels = ['yes']", "tasks.double.judge.labels", "from 2"),
        (JUDGE + "judge.accept = ['ok']", "tasks.double.judge", "not among the labels"),
        (JUDGE + "judge.accept = ['no', 'yes']", "tasks.double.judge", "every label"),
        (JUDGE.replace("output", "n"), "tasks.double.judge.prompt", "{{ output }}"),
        (JUDGE.replace("right", "{{ truth }}"), "tasks.double.judge.prompt", "row 1"),
        (JUDGE.replace("big", "big-*"), "tasks.double.judge.model", "no wildcard"),
        (DOUBLING.replace("some/model", "s3://b/c-*"), "models.main.model", 'each = "s3://b/c-*"'),
        (DOUBLING.replace('model = "some/model"', ""), "models.main.model", "required"),
        (DOUBLING + "[models.b]\nmodel = 'x'\neach = 'x*'", "models.b", "not both"),
        (DOUBLING + "[models.b]\nmodel = 'x'\nbaseline = 'b'", "models.b.baseline", "another"),
        (WATCHING.replace("/checkpoint-*", ""), "models.main.each", "'run/checkpoint-*'"),
        (WATCHING.replace("run/", "**/"), "models.main.each", "'**'"),
        (WATCHING.replace("run/", "s3://*/"), "models.main.each", "bucket"),
        (WATCHING + "[models.b]\neach = 'x*'", "models.b.each", "its own suite"),
        (DOUBLING + "[baseline]\nthreshold = 2", "baseline.threshold", "not 2"),
        (DOUBLING + "[baseline]\nthreshold = nan", "baseline.threshold", "not nan"),
        (DOUBLING + "[baseline]\nmodel = 'other'", "baseline.model", "main"),
        (DOUBLING + "[models.b]\nmodel = 'x'\nquantize = 'int3'", "models.b.quantize", "int4"),
        (DOUBLING + "[models.'a/b']\nmodel = 'x'", "models.a/b", "letters"),
        (DOUBLING.replace("[models.main]", "[[models]]"), "models", "[models.NAME]"),
        ("baseline = 'best'" + DOUBLING, "baseline", "[baseline]"),
        ("date = 'soon'" + DOUBLING, "date", "soon"),
        ("sead = 1" + DOUBLING, "sead", "'seed'"),
        (CHOOSING + "choices = ['a', 'b']", "tasks.double.answer", "answer_is"),
        (CHOOSING + "choices = '{{ n }}'", "tasks.double.choices", "two or more"),
        (CHOOSING + "chat = true", "tasks.double.chat", "no such key"),
        (SHAPED, "tasks.double.schema", "required"),
        (SHAPED + "schema.type = 'thing'", "tasks.double.schema", "not a valid JSON schema"),
        (SHAPED + "schema.'$ref' = '#/$defs/a'", "tasks.double.schema", "names nothing"),
        (SHAPED + "schema.'$ref' = 'other.json'", "tasks.double.schema", "names nothing"),
        (SHAPED + "schema = {}\nshots = 1", "tasks.double.example_answer", "required"),
    ],
)
def test_a_mistake_is_reported_with_its_key(tmp_path, text, key, hint):
    with pytest.raises(UsageError) as refusal:
        plan_of(tmp_path, text)
    assert f": {key}: " in str(refusal.value)
    assert hint in str(refusal.value)
    assert "?." not in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (b"a = ", "not valid TOML"),
        (b"a = '\xff'", "UTF-8"),
        (b"#" * 2**21, "1 MiB"),
        (b"", "models"),
    ],
    ids=["broken", "latin-1", "huge", "empty"],
)
def test_a_file_that_is_no_suite_is_refused(tmp_path, data, hint):
    (tmp_path / "suite.toml").write_bytes(data)
    with pytest.raises(BatchmillError, match=hint):
        load_suite(str(tmp_path / "suite.toml"))


@pytest.mark.parametrize("empty", ["", " ", None])
def test_an_empty_question_is_named_in_a_warning(tmp_path, empty):
    rows = [{"n": n, "answer": 2} for n in (empty, 0, empty, empty)]
    suite = write_suite(tmp_path, DOUBLING + "shots = 1", rows)
    done = command("eval", suite, "--submit", "--store", tmp_path / "store")
    assert done.stderr.splitlines()[:2] == [
        f"Warning: double: The prompt's 'n' is empty in {count}, the first at data.jsonl, row {n}."
        for count, n in [("2 of 3 items", 3), ("1 of 1 examples", 1)]
    ]


def test_a_suite_of_the_first_release_keeps_its_format_and_the_new_keys_do_not(tmp_path):
    stored = json.loads(plan_of(tmp_path).encode())
    assert (stored["format"], list(stored)) == (1, ["format", "suite", "tasks"])
    assert list(stored["suite"]["models"]["main"]) == ["model", "quantize", "dtype"]
    assert not {"samples", "pass_at"} & stored["suite"]["tasks"]["double"].keys()
    renamed = DOUBLING + "[models.b]\nmodel = 'x'\nbaseline = 'a'"
    for text in (WATCHING, JUDGE, DOUBLING + "samples = 2", renamed):
        assert plan_of(tmp_path, text).format == 2


def test_a_broken_row_stops_the_run_and_is_named(tmp_path):
    suite = write_suite(tmp_path)
    with (tmp_path / "data.jsonl").open("a") as data:
        data.write('{"n": 1,\n')
    with pytest.raises(UsageError, match=r"tasks\.double\.data: data\.jsonl, row 41"):
        make_plan(load_suite(suite))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", b"n,answer\n1,2\n3,6\n"),
        ("a.csv", "Doubles\r\n\r\nAnswer;N;note\r\n6;3;é\r\n2;1;\r\n".encode("utf-16")),
        ("a.tsv.gz", gzip.compress(b"n\tanswer\n1\t2\n3\t6\n")),
        ("a.json", json.dumps(doubling_rows([1, 3]), indent=2).encode("utf-8-sig")),
    ],
    ids=["csv", "spreadsheet", "gzip", "array"],
)
def test_the_same_rows_are_the_same_items_however_they_were_saved(tmp_path, name, data):
    clean = plan_of(tmp_path, rows=doubling_rows([1, 3]))
    (tmp_path / name).write_bytes(data)
    (tmp_path / "other.toml").write_text(
        DOUBLING.replace("data.jsonl", name), "utf-8-sig", newline="\r\n"
    )
    other = make_plan(load_suite(str(tmp_path / "other.toml")))
    assert other.tasks["double"].version.digests == clean.tasks["double"].version.digests
    assert sorted(map(json.dumps, other.requests())) == sorted(map(json.dumps, clean.requests()))


def test_examples_from_the_data_are_not_asked(tmp_path):
    plan = plan_of(tmp_path, DOUBLING + "shots = 2\nlimit = 3\ninstructions = 'Double it.'")
    opening = "Double it.\n\nTwice 0 is 0\n\nTwice 1 is 2\n\n"
    assert [body["prompt"] for body in plan.requests()] == [
        f"{opening}Twice {n} is" for n in (2, 3, 4)
    ]
    assert next(plan.requests())["stop"] == ["\n\n"]


@pytest.mark.parametrize("examples", ["'train.jsonl'", "[{ n = 7, answer = 14 }]"])
def test_a_chat_has_each_example_as_a_turn(tmp_path, examples):
    write_rows(tmp_path / "train.jsonl", doubling_rows([7]))
    extra = f"chat = true\ninstructions = 'Be brief.'\nexamples = {examples}\n"
    plan = plan_of(tmp_path, DOUBLING + extra + "example_answer = 'It is {{ answer }}.'")
    assert [tuple(message.values()) for message in next(plan.requests())["messages"]] == [
        ("system", "Be brief."),
        ("user", "Twice 7 is"),
        ("assistant", "It is 14."),
        ("user", "Twice 0 is"),
    ]


def test_an_item_has_one_seed_whatever_its_model_or_place(tmp_path):
    def seeds(text, numbers):
        requests = plan_of(tmp_path, text, doubling_rows(numbers)).requests()
        return {(body["prompt"], body["seed"]) for body in requests}

    assert seeds(DOUBLING, [1, 2]) == seeds(DOUBLING + "[models.b]\nmodel = 'x'", [2, 1])
    assert seeds(DOUBLING, [1, 2]).isdisjoint(seeds("seed = 1" + DOUBLING, [1, 2]))
    assert str(plan_of(tmp_path).job_options().date) == "2026-01-01"


def test_equal_rows_are_all_asked(tmp_path):
    plan = plan_of(tmp_path, rows=doubling_rows([5, 5, 5]))
    assert len({request["custom_id"] for request in plan.requests()}) == 3


def test_paths_count_from_the_suite_file(tmp_path, s3, s3_store):
    (tmp_path / "checkpoint").mkdir()
    suite = load_suite(write_suite(tmp_path, DOUBLING.replace("some/model", "checkpoint")))
    assert suite.models["main"].model == str(tmp_path / "checkpoint")

    s3.put(f"{s3_store}/data.jsonl", (tmp_path / "data.jsonl").read_bytes())
    text = DOUBLING.replace("data.jsonl", "../data.jsonl")
    plan = make_plan(load_suite(s3.put(f"{s3_store}/suites/My suite.toml", text.encode())))
    assert (plan.suite.name, plan.suite.models["main"].model) == ("My-suite", "some/model")
    assert plan.tasks["double"].version.items == 40


def test_the_example_suite_is_sound():
    plan = make_plan(load_suite(str(ROOT / "examples/evaluation/suite.toml")))
    assert all(task.items for task in plan.tasks.values())
