"""One huge job through `batchmill run` on the echo engine: its memory, and every record checked.

    python -P tests/benchmarks/huge_job.py [--lines 10000000] [--folder DIR]

It needs about 2.5 GB of disk for a million lines, and frees it afterwards. The exit status is 1 if
a record is wrong, or if the peaks of all the command's processes add up to more than 500 MB.
"""

import argparse
import hashlib
import heapq
import json
import resource
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import orjson
import psutil

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from processes import background

from testkit import echo

LIMIT_MB = 500
DATE = "2025-01-02"
_BAD_EVERY = 100_003


def request(line):
    """An OpenAI batch line of about 400 bytes. Sorting by prefix shuffles them."""
    content = f"Topic {line % 97}, question {line}. " + "Some more words. " * 13
    body = {"model": "echo", "messages": [{"role": "user", "content": content}]}
    return {
        "custom_id": f"request-{line}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }


def failure_of(line, lines):
    """Some lines are not JSON, and the last repeats the id of the first."""
    if line == lines:
        return "duplicate_custom_id"
    return None if line % _BAD_EVERY else "invalid_json"


def write_input(path, lines):
    with path.open("wb") as file:
        for line in range(1, lines):
            file.write((b"{" if failure_of(line, lines) else orjson.dumps(request(line))) + b"\n")
        file.write(orjson.dumps(request(1)) + b"\n")


def run(source, out):
    """Each process's peak in MB, from the kernel's high-water marks."""
    peaks = {}
    command = [*echo.COMMAND, "run", source, "--out", out, "--date", DATE]
    with background(command, {"ECHO_ROOM": "2048"}) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for pid in (member.pid for member in [root, *root.children(recursive=True)]):
                    status = Path(f"/proc/{pid}/status").read_text()
                    peaks[pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.2)
    assert process.returncode == 3, f"the command ended with {process.returncode}"
    # The last sample may have missed the largest process's peak, which the kernel also reports.
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    peaks[max(peaks, key=peaks.get)] = max(largest, *peaks.values())
    return list(peaks.values())


def records_in(path, facts):
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for row in file:
            digest.update(row)
            record = orjson.loads(row)
            assert bool(record["error"]) == (path.name == "errors.jsonl"), record
            yield record
    assert digest.hexdigest() == facts["sha256"], path


def check(out, lines):
    manifest = json.loads((out / "manifest.json").read_text())
    files = [records_in(out / name, facts) for name, facts in manifest["files"].items()]
    records, failed = heapq.merge(*files, key=lambda record: record["line"]), 0
    for line, record in zip(range(1, lines + 1), records, strict=True):
        assert record["line"] == line, record
        if code := failure_of(line, lines):
            assert record["error"]["code"] == code, record
            failed += 1
        else:
            text = record["response"]["body"]["choices"][0]["message"]["content"]
            assert record["custom_id"] == f"request-{line}", record
            assert text == f"first {echo.expected_hash(request(line), date=DATE)}", record
    counts = {"total": lines, "completed": lines - failed, "failed": failed}
    assert manifest["request_counts"] == counts, manifest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000_000)
    parser.add_argument("--folder", help="Where the files go. Default: the temporary folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, out = Path(folder, "input.jsonl"), Path(folder, "out")
        write_input(source, options.lines)
        peaks = run(source, out)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{options.lines:,} lines, {source.stat().st_size / 1e6:,.0f} MB: "
            f"{usage.ru_utime + usage.ru_stime:,.0f} CPU seconds, and peaks of "
            f"{' + '.join(f'{peak:.0f}' for peak in peaks)} = {sum(peaks):.0f} MB",
            flush=True,
        )
        check(out, options.lines)
    print("Each line has its own record, with the right answer.")
    if sum(peaks) > LIMIT_MB:
        sys.exit(f"That is more than {LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
