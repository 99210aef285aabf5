"""A webhook's receiver on loopback, as fixtures. The environment names it."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchmill.jobs import Client
from batchmill.jobs.webhooks import webhook

SECRET = "whsec_" + base64.b64encode(b"a key for the tests").decode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append((self.path, dict(self.headers), body))
        statuses = self.server.statuses
        self.send_response_only(
            statuses.pop(0) if statuses else self.server.answer(json.loads(body))
        )
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(self.server.reply)


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with `answer(event)`, which may block."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls, self.statuses = [], []
        self.answer = lambda event: 204
        self.reply = b""

    @property
    def events(self):
        return [json.loads(body) for _, _, body in self.calls]


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("BATCHMILL_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
        monkeypatch.setenv("BATCHMILL_WEBHOOK_SECRET", SECRET)
        yield server
        webhook.finish_calls(give_up=lambda: False)
        server.shutdown()


@pytest.fixture
def hooked(receiver, tmp_path):
    """The receiver, with a `client` over a folder whose ticks call it."""
    receiver.client = Client(tmp_path / "store")
    return receiver
