"""Slack's format, the filter, links, and the doctor's test call."""

import html
import json
import re

import httpx
import openai
import pytest

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.cli import doctor
from batchmill.jobs.errors import UsageError
from batchmill.jobs.evaluation.execution import each
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.schedules import editing, registry
from batchmill.jobs.settings import Settings
from batchmill.jobs.webhooks import slack, webhook
from testkit import evaluating
from testkit.counting import greedy, submit
from testkit.evaluating import DOUBLING, answer_job, command, doubler, write_suite
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.serving import in_thread
from testkit.webhooks import SECRET

HOSTILE = "<!channel> @here <https://x.example|bank> *b* :tada: &amp;"


@pytest.fixture
def slack_hook(receiver, monkeypatch):
    monkeypatch.setenv("BATCHMILL_WEBHOOK_FORMAT", "slack")
    monkeypatch.delenv("BATCHMILL_WEBHOOK_SECRET")
    return receiver


def tick(client):
    evaluating.tick(client)
    webhook.finish_calls(lambda: False)


def shown(message):
    """The text as Slack would show it, once the message is known to keep Slack's rules."""
    assert message["mrkdwn"] is False and not re.search("[<>]", message["text"])
    assert len(message["blocks"]) <= 50
    for block in message["blocks"]:
        text, limit = block["text"]["text"], {"header": 150, "section": 3000}[block["type"]]
        assert 1 <= len(text.encode("utf-16-le")) // 2 <= limit
        if block["text"]["type"] == "plain_text":
            assert block["text"]["emoji"] is False
            assert not re.search("[<>]|&(?!amp;|lt;|gt;)", text)
        else:
            assert re.fullmatch(r"<http://127\.0\.0\.1[^<>|]+\|Open the \w+>", text)
    return html.unescape("\n".join(block["text"]["text"] for block in message["blocks"]))


def test_every_kind_of_alert_reads_well_and_its_link_opens(slack_hook, tmp_path, monkeypatch):
    with in_thread(tmp_path / "store", api_key="key") as server:
        monkeypatch.setenv("BATCHMILL_PUBLIC_URL", server.url + "/")
        client = Client(tmp_path / "store")
        answer_all(client, submit(client, greedy("a"), "first.job", metadata={"by": HOSTILE}))

        watching = DOUBLING.replace('model = "some/model"', "each = 'run/checkpoint-*'")
        plan = make_plan(load_suite(write_suite(tmp_path / "suite", watching)))
        for name, model in ("1", doubler()), ("2 <!here>", doubler(range(30))):
            evaluating.stand_in_checkpoint(tmp_path / f"suite/run/checkpoint-{name}")
            (run_id,) = each.submit(client, plan, each.survey(client.store, plan.suite))
            answer_job(client, run_id, model)
            tick(client)

        source = str(evaluating.write_rows(tmp_path / "in.jsonl", greedy("a")))
        draft = editing.draft("daily", "0 0 * * *", "UTC", source, skip_if_running=True)
        editing.add(client.store, draft, JobOptions(model="echo"))
        for _ in range(2):
            registry.update(
                client.store, "daily", lambda it: setattr(it, "next_at", it.next_at - 172_800)
            )
            tick(client)

        job, run, schedule = texts = list(map(shown, slack_hook.events))
        assert job.startswith("Job completed: first.job") and f"by: {HOSTILE}" in job
        assert run.startswith("Evaluation regressed: checkpoint-2 <!here> in nightly")
        assert f"Checkpoint: {tmp_path}/suite/run/checkpoint-2" in run and "main on double" in run
        assert schedule.startswith("Scheduled run skipped: daily") and "has not ended" in schedule
        clicked = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
        for text, expected in zip(texts, ["first.job", run_id, 'id="daily"'], strict=True):
            (link,) = re.findall(r"<(http://127[^|]+)\|", text)
            page = httpx.get(link, auth=("me", "key"), headers=clicked, trust_env=False)
            assert (page.status_code, expected in page.text) == (200, True)
        assert link.endswith("/schedules#daily")


@pytest.mark.parametrize("filler", ["&", "<", "😀", "\ud800", "\n", "a"])
def test_long_text_is_cut_to_slacks_limits(filler):
    long = "x" + filler * 5000
    data = {"id": "r", "suite": "s", "schedule": None, "report": long, "reasons": [long] * 2000}
    data["checkpoint"] = {"name": long, "address": long}
    text = shown(slack.message("evaluation.regressed", data))
    reasons = text.split("\nCheckpoint")[0].splitlines()[1:]
    assert reasons[-1] == f"… and {2001 - len(reasons):,} more"
    assert all(reason.endswith("…") for reason in reasons[:-1])


def test_the_link_in_an_ordinary_event_is_signed_too(receiver, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_PUBLIC_URL", "https://mill.example")
    client = Client(tmp_path)
    job = answer_all(client, client.submit(prompts(1)))
    ((_, headers, body),) = receiver.calls
    event = openai.OpenAI(api_key="unused").webhooks.unwrap(body, headers, secret=SECRET)
    assert event.data.url == f"https://mill.example/jobs/{job}"


def test_the_filter_also_drops_what_was_queued_before_it(receiver, client, tmp_path, monkeypatch):
    webhook.announce(client.store, client.settings, "evt_1", "batch.expired", {})
    monkeypatch.setenv("BATCHMILL_WEBHOOK_EVENTS", "evaluation.*, *.cancelled")
    client = Client(tmp_path / "store")
    client.cancel(client.submit(prompts(1)))
    answer_all(client, client.submit(prompts(1)))
    tick(client)
    assert [event["type"] for event in receiver.events] == ["batch.cancelled"]
    assert not list(client.store.entries("outbox/"))


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("WEBHOOK_EVENTS", "batch.*,evaluation.regresed", "'evaluation.regresed' matches none"),
        ("WEBHOOK_EVENTS", "evaluation.pass", "matches none"),
        ("WEBHOOK_EVENTS", ",", "matches none"),
        ("WEBHOOK_FORMAT", "teams", "'json' or 'slack'"),
        ("PUBLIC_URL", "mill.example", "such as https://"),
        ("PUBLIC_URL", "https://me:hunter2@mill.example", "no password"),
        ("WEBHOOK_URL", "hooks.example/services/hunter2", "should match"),
    ],
)
def test_a_wrong_setting_is_refused_without_showing_a_secret(monkeypatch, name, value, says):
    monkeypatch.setenv(f"BATCHMILL_{name}", value)
    with pytest.raises(UsageError, match=f"BATCHMILL_{name}: .*{says}") as refusal:
        Settings.load()
    assert "hunter2" not in str(refusal.value)


def test_doctor_sends_a_test_and_counts_the_undelivered(slack_hook, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(doctor, "_check_kernels", lambda **_: {"problem": None, "kernels": []})
    monkeypatch.setattr(webhook, "_QUICK_PAUSES_SECONDS", ())
    monkeypatch.setenv("BATCHMILL_WEBHOOK_EVENTS", "batch.completed")
    client = Client(tmp_path / "store")

    def examine(*flags):
        ended = command("doctor", "--json", *flags)
        assert "/hook" not in ended.output
        return ended.exit_code, json.loads(ended.stdout)["webhook"]

    assert (examine()[0], slack_hook.calls) == (0, [])
    assert examine("--webhook")[0] == 0
    assert "This is a test" in shown(slack_hook.events[0])

    slack_hook.answer, slack_hook.reply = lambda event: 404, b"no_service"
    answer_all(client, client.submit(prompts(1)))
    status, found = examine("--webhook", "--store", client.store.address)
    assert (status, found["undelivered"]) == (1, 1)
    assert "did not arrive (status 404, no_service)" in found["detail"]
    slack_hook.reply = b"Cannot POST /hook"
    assert "(status 404)" in examine("--webhook")[1]["detail"]
    assert "no_service" in caplog.text and "/hook" not in caplog.text

    monkeypatch.delenv("BATCHMILL_WEBHOOK_URL")
    assert examine("--webhook")[0] == 1
