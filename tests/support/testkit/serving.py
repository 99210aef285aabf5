"""`batchmill serve` on loopback: in a thread of the test, or as the real command."""

import json
import threading
from contextlib import contextmanager

import httpx
import openai
import uvicorn

from batchmill.jobs.client import Client
from batchmill.jobs.server.admission import Admission, parse_aliases
from batchmill.jobs.server.app import create_app
from batchmill.jobs.server.process import listen
from testkit import echo
from testkit.fleet import Process

CHAT = "/v1/chat/completions"


def chat_lines(count, model="echo", special=None, **body):
    """An OpenAI batch file with ids r1, r2, …; `special` replaces the prompts of some lines."""
    lines = []
    for line in range(1, count + 1):
        messages = [{"role": "user", "content": (special or {}).get(line, f"question {line}")}]
        request = {"model": model, "messages": messages, **body}
        lines.append({"custom_id": f"r{line}", "method": "POST", "url": CHAT, "body": request})
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class Caller:
    """The official client, and a plain one with no key."""

    def __init__(self, url, api_key=None):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.api = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)

    def upload(self, content, name="requests.jsonl", **options):
        return self.api.files.create(file=(name, content), purpose="batch", **options)

    def create(self, content, **options):
        order = {"endpoint": CHAT, "completion_window": "24h", **options}
        return self.api.batches.create(input_file_id=self.upload(content).id, **order)

    def records(self, file_id):
        return [json.loads(line) for line in self.api.files.content(file_id).iter_lines()]

    def close(self):
        self.http.close()
        self.api.close()


@contextmanager
def in_thread(store, redis=None, api_key=None, aliases=(), max_file_bytes=1 << 30):
    """A Caller, whose `client` is the server's own."""
    client = Client(str(store), redis)
    admission = Admission(client.settings, parse_aliases(aliases, "default", client.settings))
    app = create_app(client, admission, api_key, max_file_bytes)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        caller = Caller(f"http://127.0.0.1:{listener.getsockname()[1]}", api_key)
        caller.client = client
        try:
            yield caller
        finally:
            caller.close()
            server.should_exit = True
            thread.join(60)


@contextmanager
def as_process(folder, env, *arguments, command=echo.COMMAND):
    """A Caller, with the server's `process`."""
    arguments = [*command, "serve", "--port", "0", *map(str, arguments)]
    process = Process(arguments, {name: str(it) for name, it in env.items()}, folder / "serve.log")
    try:
        url = process.await_event("server_started")[0]["url"]
        caller = Caller(url, env.get("BATCHMILL_API_KEY"))
        caller.process = process
        yield caller
        caller.close()
    finally:
        process.terminate()
        process.wait()
