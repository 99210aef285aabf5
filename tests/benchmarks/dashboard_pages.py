"""The dashboard's pages about one large job on a local S3, before and after it has ended.

    python -P tests/benchmarks/dashboard_pages.py [--lines 1000000]

It prints the time of each page, and the server's CPU time and peak memory. No model runs.
"""

import argparse
import html
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from batchmill.jobs import Client
from batchmill.jobs.state import catalog
from batchmill.jobs.state.progress import ProgressReader
from testkit.evaluating import tick
from testkit.populated import answer_with
from testkit.services import s3_server
from testkit.serving import as_process


def requests(lines):
    for line in range(1, lines + 1):
        prompt = f"Topic {line % 97}, question {line}. " + "Some more words. " * 8
        yield {"custom_id": f"request-{line}", "model": "echo", "prompt": prompt}


def visit(server, path, wanted):
    """Follow a search until it shows the line. Returns each page's seconds and CPU seconds."""
    process, costs = psutil.Process(server.process.pid), []
    while True:
        start, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
        page = server.http.get(f"/jobs/large/{path}", follow_redirects=True).raise_for_status().text
        costs.append((time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu))
        if f"question {wanted}." in page:
            return costs
        query = re.search(r'href="([^"]*)">Continue the search', page)[1]
        path = path.partition("?")[0] + html.unescape(query)


def measure(server, state, lines):
    middle = lines // 2 + 777
    for name, path, wanted in [
        ("the first page", "results", 1),
        ("from the middle", f"results?from={middle}", middle),
        ("backwards from the middle", f"results?to={middle}", middle),
        ("the last page", "results?to=end", lines),
        ("the last custom_id", f"find?custom_id=request-{lines}", lines),
        ("the one answer cut short, which is last", "results?finish_reason=length", lines),
    ]:
        seconds, cpu = zip(*visit(server, path, wanted), strict=True)
        print(f"| {state} | {name} | {len(seconds)} | {max(seconds):.2f} | {max(cpu):.2f} |")
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    print(f"Peak memory: {int(status.split('VmHWM:')[1].split()[0]) / 1024:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    lines = parser.parse_args().lines

    def reply(line):
        reason = "length" if line.number == lines else "stop"
        return {"choices": [{"text": "An answer. " * 20, "finish_reason": reason}]}

    with s3_server() as s3, tempfile.TemporaryDirectory() as folder:
        env = s3.env | {"BATCHMILL_STORE": s3.new_store()}
        os.environ.update(env)
        client = Client()
        answer_with(client, client.submit(requests(lines), id="large"), reply)
        progress = ProgressReader(client.store, catalog.load(client.store, "large"))
        progress.snapshot()
        progress.summarise()  # as ticks do while a job runs
        print("| job | page | pages | the slowest, s | its CPU, s |\n|---|---|---|---|---|")
        for state in ("running", "ended"):
            with as_process(Path(folder), env) as server:
                measure(server, state, lines)
            (Path(folder) / "serve.log").unlink()
            tick(client)


if __name__ == "__main__":
    main()
