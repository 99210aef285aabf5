"""Tables under an S3 prefix, through the command and the engine."""

import gzip
import json
import os
import subprocess
import sys

from openai.types.chat import ChatCompletion

from testkit.fixtures import s3  # noqa: F401
from testkit.models import tiny_model

FILES = {
    "_SUCCESS": b"",
    "a.csv.gz": gzip.compress("id;text\r\n1;é\r\n;no id\r\n".encode("utf-16")),
    "b/c.jsonl": b'{"id": 3, "text": "\\u00e9"}\n{"id": "\\ud83d", "text": "x"}',
}


def test_each_row_of_each_file_under_a_prefix_gets_its_record(s3, tmp_path):  # noqa: F811
    address = s3.new_store()
    bucket, _, prefix = address.removeprefix("s3://").partition("/")
    for name, data in FILES.items():
        s3.client.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=data)

    command = [sys.executable, "-P", "-m", "batchmill.jobs.cli", "run", address, "--out", tmp_path]
    command += ["--model", tiny_model(tmp_path / "model"), "--device", "cpu", "--threads", "1"]
    command += ["--template", "Say {{ text }}", "--id-column", "id", "--set", "temperature=0"]
    command += ["--set", "max_tokens=3", "--set", 'guided_json={"const": {"long": "answer"}}']
    result = subprocess.run(command, env=os.environ | s3.env, capture_output=True, text=True)
    assert result.returncode == 3, result.stderr
    assert "2 JSON answers were cut short by max_tokens" in result.stderr

    answers, failures = (
        [json.loads(line) for line in (tmp_path / name).read_bytes().splitlines()]
        for name in ("output.jsonl", "errors.jsonl")
    )
    assert [(it["line"], it["custom_id"], *it["source"].values()) for it in answers + failures] == [
        (1, "1", "a.csv.gz", 2),
        (3, "3", "b/c.jsonl", 1),
        (2, None, "a.csv.gz", 3),
        (4, None, "b/c.jsonl", 2),
    ]
    first, second = (ChatCompletion.model_validate(it["response"]["body"]) for it in answers)
    assert first.usage.prompt_tokens == second.usage.prompt_tokens
    assert first.choices[0].message.content == second.choices[0].message.content == '{"l'
