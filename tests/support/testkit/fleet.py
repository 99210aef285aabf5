"""Real worker processes over real services, and what a test asks of their results."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.state import catalog
from batchmill.jobs.state.lease import Lease
from testkit import echo
from testkit.services import eventually

DATE = "2025-01-02"
FILES = ("output.jsonl", "errors.jsonl", "manifest.json")


def prompts(count, model="echo", special=None):
    """Requests with ids r1, r2, …; `special` replaces the prompts of some line numbers."""
    return [
        {
            "custom_id": f"r{line}",
            "model": model,
            "prompt": (special or {}).get(line, f"topic {line % 7} question {line}"),
        }
        for line in range(1, count + 1)
    ]


def write_jsonl(path, requests):
    lines = (it if isinstance(it, str) else json.dumps(it) for it in requests)
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


def cli(*arguments, command=echo.COMMAND, **options):
    arguments = [*command, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)


def checked_records(read):
    """All of a job's records, once its three files have been found whole and consistent."""
    files = {name: read(name) for name in FILES}
    manifest = json.loads(files.pop("manifest.json"))
    parsed = []
    for name, data in files.items():
        assert hashlib.sha256(data).hexdigest() == manifest["files"][name]["sha256"]
        parsed.append([json.loads(line) for line in data.decode().splitlines()])
        numbers = [record["line"] for record in parsed[-1]]
        assert numbers == sorted(numbers)
    results, failures = parsed
    assert not any(record["error"] for record in results)
    assert manifest["request_counts"] == {
        "total": len({record["line"] for record in results + failures}),
        "completed": len(results),
        "failed": len(failures),
    }
    assert manifest["request_counts"]["total"] == len(results) + len(failures)
    assert sum(entry["lines"] for entry in manifest["provenance"]) == len(results)
    codes = [record["error"]["code"] for record in failures]
    assert manifest["error_counts"] == {code: codes.count(code) for code in codes}
    return sorted(results + failures, key=lambda record: record["line"])


def folder_records(folder):
    return checked_records(lambda name: (Path(folder) / name).read_bytes())


def essence(records):
    """Records less their ids, times and cached-token counts."""
    records = json.loads(json.dumps(records))
    for record in records:
        del record["id"]
        if response := record["response"]:
            del response["request_id"]
            for name in ("id", "created"):
                response["body"].pop(name, None)
            response["body"].get("usage", {}).pop("prompt_tokens_details", None)
    return records


def codes(records):
    """The error code of each line that failed."""
    return {record["line"]: record["error"]["code"] for record in records if record["error"]}


def check_answers(records, requests, job_seed=0, date=DATE):
    """Each line has a record with its id, and each answer is the echo of that very line."""
    assert [record["line"] for record in records] == list(range(1, len(requests) + 1))
    for record, request in zip(records, requests, strict=True):
        if isinstance(request, dict):
            assert record["custom_id"] == request["custom_id"]
        if not record["error"]:
            (choice,) = record["response"]["body"]["choices"]
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            assert text.split()[1] == echo.expected_hash(request, job_seed, date)


def quiet_run(requests, folder, *options):
    """The records of an undisturbed `batchmill run`, checked against its input."""
    Path(folder).mkdir(exist_ok=True)
    source = write_jsonl(Path(folder) / "input.jsonl", requests)
    done = cli("run", source, "--out", folder, "--date", DATE, *options)
    assert done.returncode in (0, 3), done.stderr
    records = folder_records(folder)
    check_answers(records, requests)
    return essence(records)


class Process(subprocess.Popen):
    def __init__(self, command, env, log):
        self.log = log
        with log.open("wb") as output:
            super().__init__(command, env=env, stdout=output, stderr=output)

    def events(self, name=None):
        lines = self.log.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if name in (None, event["event"])]

    def await_event(self, name):
        return eventually(lambda: self.events(name), what=f"{name} in {self.log}")


class Fleet:
    def __init__(self, s3, store, redis, proxy, folder):
        self.s3, self.store, self.redis, self.proxy, self.folder = s3, store, redis, proxy, folder
        self.client = Client(store, redis.url)
        self.hub = folder / "hub"
        self.hub.mkdir()
        self.processes = []
        self.env = {
            **os.environ,
            **s3.env,
            "AWS_ENDPOINT_URL": proxy.url,
            "BATCHMILL_STORE": store,
            "BATCHMILL_REDIS": redis.url,
            "BATCHMILL_LEASE_SECONDS": "1.5",
            "BATCHMILL_CHECKPOINT_SECONDS": "0.3",
            "ECHO_HUB": str(self.hub),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def latest_logs(self):
        return "\n".join(f"{it.log}:\n{it.log.read_text()[-2000:]}" for it in self.processes[-3:])

    def start(self, *arguments, command=echo.COMMAND, **env):
        log = self.folder / f"process-{len(self.processes)}.log"
        env = self.env | {name: str(value) for name, value in env.items()}
        self.processes.append(Process([*command, *map(str, arguments)], env, log))
        return self.processes[-1]

    def worker(self, *arguments, **env):
        return self.start("worker", *arguments, **env)

    def cli(self, *arguments, **env):
        return cli(*arguments, env=self.env | env)

    def submit(self, requests, id=None, **options):
        return self.client.submit(requests, id=id, options=JobOptions(date=DATE, **options))

    def completed(self, job):
        return self.client.status(job).request_counts.completed

    def await_progress(self, job, lines=1):
        eventually(lambda: self.completed(job) >= lines, what=f"{lines} lines of {job}")

    def open_gate(self, name):
        (self.hub / name).touch()

    def finish(self, job):
        """Wait for the job, and read its files as any S3 client would."""
        self.client.wait(job, timeout=240)
        return checked_records(lambda name: self.s3.get(f"{self.store}/jobs/{job}/{name}"))

    def die_holding(self, job, times):
        """What that many workers leave behind if each is killed just after it claims shard 0."""
        store = self.client.store
        for _ in range(times):
            assert Lease.claim(store, catalog.load(store, job), 0, "dead", seconds=0)
