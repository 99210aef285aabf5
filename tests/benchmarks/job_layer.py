"""What the job layer carries when the engine costs nothing.

    python -P tests/benchmarks/job_layer.py                  1, 4 and 8 workers, and start-up times
    python -P tests/benchmarks/job_layer.py --scale 1000000  time and memory of one huge job

Redis, SeaweedFS, a proxy that counts S3 requests and every worker share this machine.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from testkit.fleet import Fleet
from testkit.proxy import s3_proxy
from testkit.services import eventually, redis_server, s3_server

DEFAULT_SETTINGS = {"BATCHMILL_LEASE_SECONDS": "", "BATCHMILL_CHECKPOINT_SECONDS": ""}


def write_input(path, lines):
    """OpenAI batch lines of about 400 bytes."""
    with path.open("w") as file:
        for line in range(lines):
            content = f"Topic {line % 97}, question {line}. " + "Some more words. " * 13
            body = {"model": "echo", "messages": [{"role": "user", "content": content}]}
            request = {"custom_id": f"request-{line}", "method": "POST"}
            file.write(json.dumps(request | {"url": "/v1/chat/completions", "body": body}) + "\n")


@contextmanager
def new_fleet(s3):
    with (
        tempfile.TemporaryDirectory() as folder,
        redis_server() as redis,
        s3_proxy(s3) as proxy,
        Fleet(s3, s3.new_store(), redis, proxy, Path(folder)) as fleet,
    ):
        fleet.env |= DEFAULT_SETTINGS
        yield fleet


def finish(process):
    """Its peak memory in MB, and its CPU seconds."""
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.log.read_text()
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def carry(s3, source, lines, count):
    with new_fleet(s3) as fleet:
        workers = [fleet.worker(ECHO_ROOM=2048) for _ in range(count)]
        eventually(lambda: len(fleet.client.workers()) == count)
        fleet.proxy.calls.clear()
        started_at = time.time()
        submit_mb, _ = finish(fleet.start("submit", source, "--id", "job"))
        submitted_at = time.time()
        manifest = fleet.client.wait("job")
        assert manifest.request_counts.completed == lines
        eventually(lambda: any(worker.events("job_ended") for worker in workers))
        calls = Counter(call.kind for call in fleet.proxy.calls)
        for worker in workers:
            worker.terminate()
        worker_mb = max(finish(worker)[0] for worker in workers)
    timing = manifest.timing
    per_thousand = ", ".join(f"{n * 1000 / lines:.1f} {kind}" for kind, n in calls.most_common())
    print(
        f"| {count} | {lines / (timing.finished_at - started_at):,.0f} "
        f"| {submitted_at - started_at:.1f} | {timing.finalizing_at - submitted_at:.1f} "
        f"| {timing.finished_at - timing.finalizing_at:.1f} | {submit_mb:.0f} | {worker_mb:.0f} "
        f"| {calls.total() * 1000 / lines:.1f} ({per_thousand}) |",
        flush=True,
    )


def start_up(s3):
    with new_fleet(s3) as fleet:
        job = fleet.submit([{"model": "echo", "prompt": "hello"}])
        for arguments in (["--help"], ["status", job]):
            seconds = []
            for _ in range(5):
                started_at = time.monotonic()
                assert fleet.cli(*arguments).returncode == 0
                seconds.append(time.monotonic() - started_at)
            print(f"batchmill {arguments[0]}: {statistics.median(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--scale", type=int, metavar="LINES")
    options = parser.parse_args()
    lines = options.scale or options.lines
    with tempfile.TemporaryDirectory() as folder, s3_server() as s3:
        os.environ.update(s3.env)
        source = Path(folder) / "input.jsonl"
        write_input(source, lines)
        print(
            f"{lines:,} lines, {source.stat().st_size / 1e6:,.0f} MB, load {os.getloadavg()[0]:.1f}"
        )
        print(
            "| workers | lines/s in all | submit s | work s | assembly s | submit MB | worker MB "
            "| S3 requests per 1,000 lines |\n" + "|---" * 8 + "|"
        )
        for count in (1,) if options.scale else (1, 4, 8):
            carry(s3, source, lines, count)
        if not options.scale:
            start_up(s3)


if __name__ == "__main__":
    main()
