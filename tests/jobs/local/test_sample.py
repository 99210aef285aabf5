"""`run --limit`."""

import shutil
from pathlib import Path

import pytest

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.local.sample import folder_for_sample
from testkit.fleet import FILES, cli, folder_records

TABLE = 'id,text\na,"Hi\x1b[2J\x9b\r\nLine 9"\nb\x07,Bye\n,no id\nd,four\n'


def run(*options):
    template = "--template", "Say: {{ text }}", "--id-column", "id", "--model", "echo"
    messages = "--set", 'messages=[{"role": "system", "content": "Row {{ id }}"}]'
    return cli("run", "in.csv", "--out", "out", *template, *messages, *options)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(TABLE)


def test_a_sample_shows_its_prompts_and_leaves_a_full_job_in_its_place():
    sampled, records = run("--limit", "3"), folder_records(Path("out"))
    answers = [it["response"]["body"]["choices"][0]["message"]["content"] for it in records[:2]]
    assert sampled.stdout.splitlines() == [
        "Line 1 (a)",
        "  system:    Row a",
        "  user:      Say: Hi [2J ",
        "             Line 9",
        f"  answer:    {answers[0]}",
        "",
        "Line 2 (b )",
        "  system:    Row b ",
        "  user:      Say: Bye",
        f"  answer:    {answers[1]}",
        "",
        "Line 3",
        "  error:     invalid_request: The row has no id in 'id'.",
        "",
    ]
    assert folder_for_sample(Path("out")) == Path("out")

    assert run().stdout == ""
    files = {name: Path("out", name).read_bytes() for name in FILES}
    again = run("--limit", "1", "--overwrite", "--seed", "1")
    assert "The results are in out/sample." in again.stderr
    assert len(folder_records(Path("out/sample"))) == 1
    assert {name: Path("out", name).read_bytes() for name in FILES} == files

    shutil.rmtree("out/.batchmill")
    assert folder_for_sample(Path("out")) == Path("out/sample"), "files of unknown origin"


def test_a_full_job_that_is_under_way_keeps_its_folder_though_it_has_no_answers():
    client = Client("out/.batchmill")
    job = client.submit("in.csv", options=JobOptions(model="echo", template="{{ text }}"))
    assert folder_for_sample(Path("out")) == Path("out/sample")
    client.cancel(job)
    assert folder_for_sample(Path("out")) == Path("out")
