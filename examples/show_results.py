"""Print the answers and failures in a result folder: `python show_results.py DIR`."""

import json
import sys
from pathlib import Path

folder = Path(sys.argv[1])
with (folder / "output.jsonl").open(encoding="utf-8") as results:
    for record in map(json.loads, results):
        choice = record["response"]["body"]["choices"][0]
        answer = choice["message"]["content"] if "message" in choice else choice["text"]
        print(f"{record['custom_id']}: {answer.strip()}")
with (folder / "errors.jsonl").open(encoding="utf-8") as failures:
    for record in map(json.loads, failures):
        error = record["error"]
        print(f"{record['custom_id']}: line {record['line']}, {error['code']}: {error['message']}")
