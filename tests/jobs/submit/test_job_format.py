"""Which jobs a worker of the first release must decline."""

import pytest
from typer.testing import CliRunner

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.cli.schedule import app
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.schedules import registry
from batchmill.jobs.state import catalog
from testkit import evaluating
from testkit.echo import EchoServer
from testkit.fleet import write_jsonl
from testkit.running import run_to_end

USER = {"role": "user", "content": "Hi"}
CHAT = {"model": "echo", "messages": [USER]}
TOOL = {"type": "function", "function": {"name": "f"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}


@pytest.fixture
def folder_client(tmp_path):
    return Client(str(tmp_path / "store"))


def stored(client, *lines, **options):
    job = client.submit([CHAT, *lines, CHAT], options=JobOptions(**options))
    return catalog.load(client.store, job)


@pytest.mark.parametrize(
    "line",
    [
        {"model": "echo", "input": "Hi"},
        CHAT | {"prompt_logprobs": 0},
        CHAT | {"random_seed": 1},
        CHAT | {"reasoning_effort": "none"},
        CHAT | {"thinking_token_budget": 8},
        CHAT | {"include_reasoning": False},
        CHAT | {"sampling_defaults": "model"},
        CHAT | {"messages": [USER | {"parsed": {}}]},
        CHAT | {"messages": [{"role": "function", "content": "1"}]},
        CHAT | {"tools": [TOOL], "tool_choice": ALLOWED},
        CHAT | {"guided_json": {"propertyNames": {"enum": ["a"]}}},
        CHAT | {"guided_json": '{"type": "string", "format": "path"}'},
        CHAT | {"guided_json": {"type": "integer", "maximum": 2**63 - 1}},
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}},
    ],
)
def test_one_later_line_gives_a_job_the_second_format(folder_client, line):
    job = stored(folder_client, line)
    assert (job.format, job.settled.failed) == (2, 0)


def test_other_jobs_are_stored_as_before(folder_client):
    usual = CHAT | {"temperature": 0, "prompt_logprobs": None, "tools": [TOOL]}
    dated = CHAT | {"guided_json": '{"type": "string", "format": "date"}'}
    refused = {"model": "echo", "input": "Hi", "background": True}
    job = stored(folder_client, usual, dated, refused, sampling_defaults="openai")
    assert (job.format, job.settled.failed) == (1, 1)
    assert b"sampling_defaults" not in job.encode()
    assert stored(folder_client, sampling_defaults="model").format == 2
    job = stored(folder_client, quantize="int8", kv_dtype="auto", aliases={"a": {"model": "b"}})
    assert job.format == 1 and b"kv_dtype" not in job.encode()


@pytest.mark.parametrize(("key", "value"), [("kv_dtype", "int8"), ("quantize", "fp8")])
def test_a_later_precision_gives_the_second_format(folder_client, tmp_path, key, value):
    for options in ({key: value}, {"aliases": {"echo": {"model": "echo", key: value}}}):
        job = stored(folder_client, **options)
        assert (job.format, getattr(job.models[0], key)) == (2, value)

    twin = f"[models.small]\nmodel = 'some/model'\n{key} = '{value}'"
    suite = evaluating.write_suite(tmp_path, evaluating.DOUBLING + twin)
    assert make_plan(load_suite(str(suite))).format == 2

    write_jsonl(path := tmp_path / "in.jsonl", [CHAT])
    store = folder_client.store
    flags = ["--cron", "0 2 * * *", f"--{key.replace('_', '-')}", value, "--store", store.address]
    assert CliRunner().invoke(app, ["add", "night", str(path), *flags]).exit_code == 0
    schedule = registry.Schedule.read(store, registry.key_of("night"))
    assert (schedule.format, getattr(schedule.options, key)) == (2, value)


def test_a_retry_keeps_the_format(folder_client):
    line = {"model": "echo", "prompt": "!fail out_of_memory", "random_seed": 1}
    job = stored(folder_client, line).id
    run_to_end(folder_client, EchoServer(), job)
    assert catalog.load(folder_client.store, folder_client.retry(job)).format == 2


@pytest.mark.parametrize(
    ("line", "source", "expected"),
    [(CHAT, "openai", 1), (CHAT, "model", 2), ({"model": "echo", "input": "Hi"}, "openai", 2)],
)
def test_a_schedule_has_the_format_of_its_jobs(folder_client, tmp_path, line, source, expected):
    write_jsonl(path := tmp_path / "in.jsonl", [line])
    store = folder_client.store
    flags = ["--cron", "0 2 * * *", "--sampling-defaults", source, "--store", store.address]
    assert CliRunner().invoke(app, ["add", "night", str(path), *flags]).exit_code == 0
    schedule = registry.Schedule.read(store, registry.key_of("night"))
    assert (schedule.format, schedule.options.sampling_defaults) == (expected, source)
