"""A trained model that thinks, through `batchmill run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BUDGET = 24


def record_of(key, kind):
    properties = {key: {"type": kind}}
    return {"type": "object", "properties": properties, "required": [key]} | {
        "additionalProperties": False
    }


@pytest.mark.slow
def test_smollm3_thinks_and_then_gives_json_or_calls_a_tool(tmp_path):
    function = {"name": "get_weather", "parameters": record_of("city", "string")}
    lines = {
        'What is 12 times 12? Answer as {"product": …}.': {
            "guided_json": record_of("product", "integer")
        },
        "What is the weather in Lisbon now?": {
            "tools": [{"type": "function", "function": function}]
        },
    }
    common = {"temperature": 0, "max_tokens": 80, "thinking_token_budget": BUDGET}
    system = {"role": "system", "content": "Be brief. /think"}
    with (tmp_path / "in.jsonl").open("w") as file:
        for question, fields in lines.items():
            messages = [system, {"role": "user", "content": question}]
            print(json.dumps({"messages": messages} | common | fields), file=file)
    command = [Path(sys.executable).with_name("batchmill"), "run", tmp_path / "in.jsonl"]
    options = ["--model", "HuggingFaceTB/SmolLM3-3B", "--quantize", "int8", "--device", "cpu"]
    subprocess.run([*command, *options, "--out", tmp_path / "out"], check=True)

    records = (tmp_path / "out/output.jsonl").read_text().splitlines()
    bodies = [json.loads(record)["response"]["body"] for record in records]
    product, weather = (body["choices"][0]["message"] for body in bodies)
    print(product, weather)
    assert product["reasoning"]
    assert 0 < bodies[0]["usage"]["completion_tokens_details"]["reasoning_tokens"] <= BUDGET
    assert json.loads(product["content"]) == {"product": 144}
    (call,) = (call["function"] for call in weather["tool_calls"])
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Lisbon"})
