"""The job layer's memory and CPU time when answers are reused, and the engine costs nothing.

    python -P tests/benchmarks/reuse.py [--lines 1000000]

Each job is submitted to SeaweedFS by one process, and run and assembled by one worker.
"""

import argparse
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from job_layer import new_fleet
from processes import peak_and_cpu

from testkit.fleet import DATE
from testkit.services import s3_server


def write_input(path, rows):
    """Greedy chats of about 300 bytes, with no ids."""
    with path.open("w") as file:
        for row in rows:
            content = f"Topic {row % 97}, question {row}. " + "Some more words. " * 13
            messages = [{"role": "user", "content": content}]
            file.write(json.dumps({"model": "echo", "messages": messages, "temperature": 0}) + "\n")


def carry(fleet, name, rows, expected, *options):
    write_input(source := fleet.folder / "input.jsonl", rows)
    submit = peak_and_cpu(fleet.start("submit", source, "--id", name, "--date", DATE, *options))
    worker = peak_and_cpu(fleet.worker("--exit-when-idle", 0, ECHO_ROOM=2048))
    manifest = fleet.client.status(name)
    assert manifest.is_finished and not manifest.request_counts.failed
    counts = manifest.request_counts.completed, manifest.reused, manifest.deduplicated
    computed = counts[0] - counts[1] - counts[2]
    assert computed == expected, counts
    cells = [name, *(f"{it:,.0f}" for it in (*counts, computed, *submit, *worker))]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    lines = parser.parse_args().lines
    new, distinct = lines // 100, lines // 10
    print(
        "| job | lines | reused | deduplicated | computed | submit MB | submit CPU s | worker MB "
        "| worker CPU s |\n" + "|---" * 9 + "|"
    )
    with s3_server() as s3:
        os.environ.update(s3.env)
        with new_fleet(s3) as fleet:
            carry(fleet, "first", range(lines), lines)
            # The rows come in the opposite order, so none keeps its id or its section.
            carry(fleet, "second", reversed(range(new, lines + new)), new, "--reuse", "first")
            carry(fleet, "repeating", (row % distinct for row in range(lines)), distinct)


if __name__ == "__main__":
    main()
