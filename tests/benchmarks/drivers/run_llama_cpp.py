"""Time llama.cpp's server on a GGUF file, with one client for each of its slots."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from socket import AF_UNIX, socket

from timing import CORES, argument_parser, time_generation

SLOTS = 16
GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "ignore_eos": True}


def call(address, method, path, body=None):
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket(AF_UNIX)
        connection.sock.connect(address)
        connection.request(method, path, body and json.dumps(body))
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        raise ConnectionError(f"{path} answered {response.status}: {content[:300]}")
    return json.loads(content)


def wait_until_loaded(server, address):
    while server.poll() is None:
        with suppress(OSError):
            return call(address, "GET", "/health")
        time.sleep(0.1)
    return sys.exit(f"llama-server ended with status {server.returncode}")


def generate(address, requests):
    def complete(request):
        body = {"prompt": request["prompt"], "n_predict": request["max_tokens"], **GREEDY}
        return call(address, "POST", "/completion", body)["tokens_predicted"]

    with ThreadPoolExecutor(SLOTS) as clients:
        return sum(clients.map(complete, requests))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--server", required=True, help="the llama-server program")
    arguments = parser.parse_args()
    longest = max(len(request["prompt"]) + request["max_tokens"] for request in arguments.requests)
    with tempfile.TemporaryDirectory() as folder:
        address = str(Path(folder, "llama.sock"))
        options = {
            "--model": arguments.model,
            "--host": address,
            "--parallel": SLOTS,
            "--ctx-size": SLOTS * (longest + 32),
            "--threads": len(CORES),
            "--threads-http": SLOTS + 2,
            "--flash-attn": "on",
            "--cache-ram": 0,  # each slot still reuses its own prefix; saving prompts only costs
        }
        words = [str(word) for option in options.items() for word in option]
        with subprocess.Popen([arguments.server, *words], stdout=sys.stderr) as server:
            try:
                wait_until_loaded(server, address)
                time_generation(partial(generate, address), arguments.requests)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
