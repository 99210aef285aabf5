import json
import os
import subprocess
import sys

import pytest

from testkit.models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"))
    (folder / "model.safetensors").unlink()
    return str(folder)


def validate(lines, *arguments, **environment):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    command = [sys.executable, "-P", "-m", "batchmill.jobs.cli", "validate", "-", *arguments]
    return subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", env=os.environ | environment
    )


def test_bad_lines_and_token_counts_are_found_with_no_weights(model):
    lines = [
        {"custom_id": "a", "prompt": [5, 6, 7, 8], "max_tokens": 3, "n": 2},
        {"prompt": [[5, 6, 263], [5], [6, 6]], "max_tokens": 1},
        "{broken",
        {"prompt": [5] * 600},
        {"custom_id": "a", "prompt": "again"},
        {"prompt": "a", "model": "/no/such/model"},
        {"prompt": "a", "guided_json": {"pattern": "(?=a"}},
        {"prompt": [[5] * 100] * 8, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
    ]
    result = validate(lines, "--json", "--set", f"model={model}")
    report = json.loads(result.stdout)
    assert (result.returncode, report["total"], report["failed"]) == (3, 8, 6)
    assert [(error["line"], error["code"]) for error in report["errors"]] == [
        (3, "invalid_json"),
        (4, "context_length_exceeded"),
        (5, "duplicate_custom_id"),
        (6, "model_not_found"),
        (7, "invalid_request"),
        (8, "invalid_request"),
    ]
    counts = {"lines": 2, "prompt_tokens": 10, "distinct_prompt_tokens": 7, "longest_prompt": 4}
    assert report["models"] == [{"model": model, **counts, "max_completion_tokens": 9}]


def test_a_good_table_is_summed_up_in_words(model):
    result = validate(["text", "a", "a"], "--template", "{{ text }}", "--model", model)
    assert result.returncode == 0
    assert "2 of 2 lines are good." in result.stdout
    assert "(50% shared)" in result.stdout


def test_a_missing_model_is_reported_on_any_terminal():
    lines = [{"custom_id": "é\x1b", "prompt": "a", "model": "/no/such/model"}]
    result = validate(lines, PYTHONIOENCODING="ascii")
    assert result.returncode == 1
    assert "line 1 (\\xe9 ): model_not_found: " in result.stdout


def test_an_unreadable_input_gets_one_sentence(model):
    result = validate(['[{"prompt": "a"},'], "--model", model)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "Cannot read stdin: its JSON array is cut short after item 1.\n"
