"""A job through `submit`, Redis, a Celery worker and S3, read back by a plain boto3 client."""

import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import ours
import pytest
from processes import BenchmarkError, background, execute
from workloads import write_lines

from testkit.services import redis_server, s3_server


def submit(lines, *options):
    """The worker is up, with the model loaded by a one-line job, before the clock starts."""
    try:
        with redis_server() as redis, s3_server() as s3:
            store = s3.new_store()
            variables = {**s3.env, "BATCHMILL_STORE": store, "BATCHMILL_REDIS": redis.url}
            with background([ours.BATCHMILL, "worker"], variables, stdout=subprocess.DEVNULL):
                _submit_and_wait(ours.one_line(lines[0]["body"]["model"]), options, variables)
                finished = _submit_and_wait(lines, options, variables)
            manifest, output, errors = (
                _read(s3.client, f"{store}/jobs/{finished.stdout.strip()}/{name}")
                for name in ("manifest.json", "output.jsonl", "errors.jsonl")
            )
    except (pytest.skip.Exception, pytest.fail.Exception) as no_server:
        raise BenchmarkError(no_server.msg) from None
    if errors:
        raise BenchmarkError(f"a line failed: {errors.splitlines()[0].decode()}")
    job = ours.Job.read(manifest, output, finished)
    ours.check_output_tokens("batchmill", job.tokens("completion"), lines)
    return job


def _submit_and_wait(lines, options, variables):
    with tempfile.TemporaryDirectory() as folder:
        requests = Path(folder) / "requests.jsonl"
        write_lines(requests, lines)
        return execute(ours.BATCHMILL, "submit", requests, "--wait", *options, variables=variables)


def _read(client, address):
    place = urlsplit(address)
    return client.get_object(Bucket=place.netloc, Key=place.path.lstrip("/"))["Body"].read()
