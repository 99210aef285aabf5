"""Runs Redis, S3, workers, tick and the server on this machine, without Docker, until Ctrl-C.

Options that are not listed here go to each `batchmill worker`.
"""

import argparse
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

INFRA = Path(__file__).absolute().parent
BATCHMILL = [sys.executable, "-P", "-m", "batchmill.jobs.cli"]
BUCKET = "batchmill"


def program(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}{INFRA.parent}/.tools/bin")
    return path or sys.exit(f"{name} is not on PATH: install redis-server and seaweedfs.")


def require_free(ports: list[int]) -> None:
    for port in ports:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            sys.exit(f"Port {port} is in use: stop the other stack, or choose another --port.")


def settings(folder: Path, port: int) -> dict[str, str]:
    """The stack's environment, which is also written to `folder/env` for shells."""
    secret = folder / "secret"
    if not secret.exists():
        secret.write_text(secrets.token_hex(16))
    values = {
        "BATCHMILL_STORE": f"s3://{BUCKET}/store",
        "BATCHMILL_REDIS": f"redis://127.0.0.1:{port}/0",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port + 1}",
        "AWS_ACCESS_KEY_ID": "batchmill",
        "AWS_SECRET_ACCESS_KEY": secret.read_text(),
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    (folder / "env").write_text("".join(f"export {name}={it}\n" for name, it in values.items()))
    return values


def servers(folder: Path, port: int) -> dict[str, list[str]]:
    (folder / "s3").mkdir(exist_ok=True)
    parts = enumerate(("s3", "master", "volume", "filer"), start=port + 1)
    return {
        "redis": [
            *(program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)),
            *("--dir", str(folder), "--save", "", "--appendonly", "yes"),
        ],
        "s3": [
            *(program("weed"), "server", f"-dir={folder / 's3'}", "-s3", "-s3.port.iceberg=0"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-volume.max=0", "-master.volumeSizeLimitMB=256"),
            *(f"-{part}.port={number}" for number, part in parts),
            # Unless it is told its gRPC port, it may spin on a core (SeaweedFS's issue 9045).
            f"-master.port.grpc={port + 10_002}",
        ],
    }


class Stack:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self.folder = folder
        self.environment = environment
        self.commands: dict[str, list[str]] = {}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: list[str]) -> subprocess.Popen[bytes]:
        self.commands[name] = command
        with (self.folder / f"{name}.log").open("ab") as log:
            # In its own group, so that on Ctrl-C the servers outlive the workers' checkpoints.
            self.processes[name] = subprocess.Popen(
                command, env=self.environment, stdout=log, stderr=log, process_group=0
            )
        return self.processes[name]

    def keep_running(self) -> None:
        while True:
            time.sleep(2)
            for name, process in list(self.processes.items()):
                if process.poll() == 2:
                    sys.exit(f"{name} was used wrongly: see {self.folder / name}.log")
                if process.poll() is not None:
                    print(f"{name} ended with status {process.returncode}; starting it again.")
                    self.start(name, self.commands[name])

    def stop(self) -> None:
        for name, process in reversed(self.processes.items()):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1 if name == "s3" else 12)  # SeaweedFS lingers, and survives a kill
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path(".stack"), help="for data and logs")
    parser.add_argument("--port", type=int, default=16379, help="the first of six ports")
    parser.add_argument("--workers", type=int, default=1)
    options, worker_options = parser.parse_known_args()
    folder, port = options.folder.absolute(), options.port
    require_free([*range(port, port + 6), *range(port + 10_001, port + 10_005)])
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    stack = Stack(folder, {**os.environ, **settings(folder, port)})
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        for name, command in servers(folder, port).items():
            stack.start(name, command)
        bucket = [sys.executable, "-P", str(INFRA / "make_bucket.py"), BUCKET]
        if stack.start("bucket", bucket).wait():
            sys.exit(f"S3 did not start: see {folder / 's3.log'}")
        del stack.processes["bucket"]
        stack.start("tick", [*BATCHMILL, "tick", "--every", "10"])
        stack.start("server", [*BATCHMILL, "serve", "--port", str(port + 5)])
        for index in range(options.workers):
            stack.start(f"worker-{index + 1}", [*BATCHMILL, "worker", *worker_options])
        print(f"Ready. Logs are in {options.folder}. In another shell: . {folder}/env")
        print(f"The dashboard is at http://127.0.0.1:{port + 5}, and the API at /v1.", flush=True)
        stack.keep_running()
    except KeyboardInterrupt:
        pass
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        stack.stop()


if __name__ == "__main__":
    main()
