"""Real Redis and S3 servers on loopback. The fixtures over these are in `testkit.fixtures`."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import boto3
import redis
from botocore.config import Config

from testkit.needs import ROOT, missing

BUCKET = "batchmill"
ACCESS_KEY, SECRET_KEY = "test-key", "test-secret-key"


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}{ROOT / '.tools/bin'}")
    return path or missing(f"{name} is neither on PATH nor in .tools/bin")


def eventually(condition, timeout=120, what=None):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(0.05)
    return value


def free_port(span=1):
    """The first of `span` ports, free like their twins 10,000 higher, which SeaweedFS takes too."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        try:
            for candidate in (port + step + twin for step in range(span) for twin in (0, 10_000)):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", candidate))
        except OSError:
            continue
        return port


def _succeeds(call):
    try:
        call()
    except Exception:
        return False
    return True


class RedisServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", retry=None)
        self._process = None

    def start(self, *options, sentinel=None):
        """It keeps nothing on disk, so each start is empty. A `sentinel` needs a file to write."""
        mode = (sentinel, "--sentinel") if sentinel else ()
        command = [program("redis-server"), *mode, "--bind", "127.0.0.1", "--port", str(self.port)]
        self._process = subprocess.Popen(
            [*command, "--save", "", *options], stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir()
        )
        eventually(lambda: _succeeds(self.client.ping), what="Redis")

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None


@contextmanager
def redis_server(*options, sentinel=None):
    server = RedisServer()
    try:
        server.start(*options, sentinel=sentinel)
        yield server
    finally:
        server.kill()


class S3Server:
    def __init__(self, port):
        self.port = port
        self.bucket = BUCKET
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY, None, "us-east-1").client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            config=Config(retries={"total_max_attempts": 1}),
        )

    def new_store(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:10]}"

    def key_of(self, address):
        return address.removeprefix(f"s3://{BUCKET}/")

    def put(self, address, data):
        self.client.put_object(Bucket=BUCKET, Key=self.key_of(address), Body=data)
        return address

    def get(self, address):
        return self.client.get_object(Bucket=BUCKET, Key=self.key_of(address))["Body"].read()

    def keys(self, address):
        prefix = self.key_of(address) + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [it["Key"].removeprefix(prefix) for page in pages for it in page.get("Contents", ())]


@contextmanager
def s3_server():
    """SeaweedFS, with one bucket."""
    weed = program("weed")
    server, master = S3Server(free_port()), free_port()
    with tempfile.TemporaryDirectory(prefix="batchmill-s3-") as folder:
        command = [
            *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            # Unless it is told its gRPC port, it may spin on a core (SeaweedFS's issue 9045).
            *(f"-master.port={master}", f"-master.port.grpc={master + 10_000}"),
            *(f"-{part}.port={free_port()}" for part in ("volume", "filer")),
            *("-s3", f"-s3.port={server.port}", "-s3.port.iceberg=0", "-master.telemetry=false"),
            "-master.peers=none",  # or it waits for an election
            *("-volume.max=0", "-master.volumeSizeLimitMB=256"),
        ]
        with (Path(folder) / "log").open("wb") as log:
            process = subprocess.Popen(
                command, env=os.environ | server.env, stdout=log, stderr=log, cwd=folder
            )
        try:
            eventually(lambda: _succeeds(server.client.list_buckets), what="SeaweedFS")
            eventually(lambda: _succeeds(lambda: server.client.create_bucket(Bucket=BUCKET)))
            for name in ("first", "second"):  # a fresh server stalls on its second write too
                write = partial(server.put, f"s3://{BUCKET}/ready/{name}", b"yes" * 999)
                eventually(partial(_succeeds, write))
            yield server
        finally:
            process.kill()
            process.wait()
