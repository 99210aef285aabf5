"""A slow worker's warnings in a job's status, also where an earlier release shares the store."""

import json
import os

from batchmill.jobs.cli import report
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.manifest import Manifest
from testkit import echo
from testkit.fleet import Process, cli, prompts
from testkit.handwork import ORIGIN, answer_all, claim
from testkit.services import eventually


def test_status_list_and_wait_warn_before_the_first_answer(client, tmp_path):
    job = client.submit(prompts(1, model="slow", special={1: "!gate end"}))
    env = os.environ | {"BATCHMILL_STORE": client.store.address, "ECHO_HUB": str(tmp_path)}
    warning = f"slow: {echo.WARNING}"
    worker = Process([*echo.COMMAND, "worker"], env, tmp_path / "log")
    try:
        assert eventually(lambda: client.status(job).warnings) == [warning]
        assert client.status(job).provenance == []
        assert f"Warning: {warning}" in cli("status", job, env=env).stdout
        assert warning in cli("list", env=env).stdout
        assert cli("wait", job, "--timeout", 0, env=env).stderr.count(f"Warning: {warning}") == 1
        (tmp_path / "end").touch()
        assert client.wait(job, timeout=120).warnings == [warning]
    finally:
        worker.kill()
        worker.wait()


def test_a_warning_leaves_with_its_holder(client):
    job = client.submit(prompts(2))
    lease = claim(client, job)
    lease.report_loaded(["It is slow."])
    lease.write()
    assert client.status(job).warnings == ["echo: It is slow."]
    taken = lease.state.model_copy(update={"holder": "an earlier release, which keeps the field"})
    client.store.put(lease.job.lease_key(0), taken.encode())
    assert client.status(job).warnings == []
    lease.release(None, 0)
    lease.write()
    assert claim(client, job) and client.status(job).warnings == []


def test_workers_with_one_fingerprint_pool_a_bounded_number_of_warnings():
    def tally_of(warnings):
        total = Counts()
        for listed in warnings:
            entry = ORIGIN.model_copy(update={"warnings": listed, "lines": 1})
            total.add(Counts(provenance={entry.system_fingerprint: entry}))
        (entry,) = total.provenance.values()
        return entry.lines, entry.warnings

    assert tally_of([[], ["a"], [], ["a"]]) == (4, ["a"])
    many = [[f"{n:03}"] for n in range(100)]
    assert tally_of(many) == tally_of(many[::-1]) == (100, [f"{n:03}" for n in range(8)])


def test_an_earlier_releases_manifest_still_warns_of_its_kernels(client):
    stored = json.loads(client.status(answer_all(client, client.submit(prompts(2)))).encode())
    del stored["warnings"], stored["provenance"][0]["warnings"]
    assert Manifest.model_validate(stored).warnings == []
    stored["provenance"][0]["fallbacks"] = ["sampler 9"]
    manifest = Manifest.model_validate(stored)
    assert report.summary(manifest).count("slow reference kernels for sampler 9.") == 1
    assert Manifest.model_validate_json(manifest.encode()) == manifest
