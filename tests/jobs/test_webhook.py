import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from batchmill.jobs import BatchmillError, Client
from batchmill.jobs.tick import Tick
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.services import eventually

SECRET = "whsec_" + base64.b64encode(b"a key for the tests").decode()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append((self.path, dict(self.headers), body))
        self.send_response_only(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("Location", "/elsewhere")
        self.end_headers()


@pytest.fixture
def receiver(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.calls, server.statuses = [], []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("BATCHMILL_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
        monkeypatch.setenv("BATCHMILL_WEBHOOK_SECRET", SECRET)
        monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.2")
        yield server
        server.shutdown()


def test_the_openai_client_verifies_the_event(receiver, tmp_path):
    client = Client(tmp_path)
    job = answer_all(client, client.submit(prompts(2)))
    Tick(client).run()

    ((_, headers, body),) = receiver.calls
    webhooks = openai.OpenAI(api_key="unused").webhooks
    event = webhooks.unwrap(body, headers, secret=SECRET)
    assert (event.type, event.data.id) == ("batch.completed", job)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        webhooks.unwrap(body + b" ", headers, secret=SECRET)


def test_later_ticks_retry_until_it_arrives_and_follow_no_redirect(receiver, tmp_path):
    receiver.statuses = [500, 302, 429, 503]
    client = Client(tmp_path)
    client.cancel(client.submit(prompts(2)))
    eventually(lambda: Tick(client).run().counts["webhooks"])
    Tick(client).run()

    assert [path for path, _, _ in receiver.calls] == ["/hook"] * 5
    assert len({body for _, _, body in receiver.calls}) == 1
    assert json.loads(receiver.calls[0][2])["type"] == "batch.cancelled"


def test_an_address_without_a_secret_is_refused(receiver, monkeypatch, tmp_path):
    monkeypatch.delenv("BATCHMILL_WEBHOOK_SECRET")
    with pytest.raises(BatchmillError, match="BATCHMILL_WEBHOOK_SECRET"):
        Client(tmp_path)
