import openai
import pytest

from batchmill.jobs import BatchmillError, Client
from batchmill.jobs.tick import Tick
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.services import eventually
from testkit.webhooks import SECRET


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


def test_later_ticks_retry_until_it_arrives_and_follow_no_redirect(receiver, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.2")
    receiver.statuses = [500, 302, 429, 503]
    client = Client(tmp_path)
    client.cancel(client.submit(prompts(2)))
    eventually(lambda: Tick(client).run().counts["webhooks"])
    Tick(client).run()

    assert [path for path, _, _ in receiver.calls] == ["/hook"] * 5
    assert len({body for _, _, body in receiver.calls}) == 1
    assert receiver.events[0]["type"] == "batch.cancelled"


def test_an_address_without_a_secret_is_refused(receiver, monkeypatch, tmp_path):
    monkeypatch.delenv("BATCHMILL_WEBHOOK_SECRET")
    with pytest.raises(BatchmillError, match="BATCHMILL_WEBHOOK_SECRET"):
        Client(tmp_path)
