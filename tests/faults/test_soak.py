"""Random faults, one upon another, while jobs keep coming. `make soak` runs the long form."""

import os
from collections import Counter, defaultdict

import pytest

from testkit.chaos import Chaos
from testkit.fleet import check_answers, codes, prompts

FAULTS = int(os.environ.get("SOAK_FAULTS", 0))  # by default, one of each kind
SEED = int(os.environ.get("SOAK_SEED", 1))
REQUESTS = [*prompts(300, special={5: "!fail context_length_exceeded"}), "{", *prompts(1)]
REQUESTS += [it | {"custom_id": f"b{n}"} for n, it in enumerate(prompts(60, model="other"))]
FAILURES = {5: "context_length_exceeded", 301: "invalid_json", 302: "duplicate_custom_id"}
LOST_AT_INTAKE = {301: "input_lost", 302: "input_lost"}


def check_revisions(records, manifest):
    """All of a model's answers come from the one revision that the manifest names."""
    origins = {entry.model: entry for entry in manifest.provenance}
    assert len(origins) == len(manifest.provenance), manifest
    for body in (record["response"]["body"] for record in records if not record["error"]):
        origin = origins[body["model"]]
        assert body["system_fingerprint"] == origin.system_fingerprint
        assert body["choices"][0]["text"].split()[0] == origin.revision


def check_job(chaos, job):
    """Returns whether it needed a retry, which only damage to its own checkpoints excuses."""
    fleet, (requests, options), damaged = chaos.fleet, chaos.jobs[job], chaos.damaged[job]
    expected = FAILURES if requests is REQUESTS else {}
    records, last = fleet.finish(job), job
    check_answers(records, requests, options.get("seed", 0))
    if "/records/0" in damaged and "batch_aborted" in codes(records).values():
        last = fleet.client.retry(job)
        chaos.wait_until(lambda: fleet.client.status(last).is_finished, f"the retry of {job}")
        records = fleet.finish(last)
        check_answers(records, requests)
    excused = [expected | LOST_AT_INTAKE] if "/records/intake" in damaged else []
    assert codes(records) in [expected, *excused], (job, damaged)
    check_revisions(records, fleet.client.status(last))
    return last != job


@pytest.mark.timeout(600 + 10 * FAULTS)
@pytest.mark.long
def test_no_line_is_lost_doubled_or_changed(fleet):
    chaos, running, dealt, retried = Chaos(fleet, SEED), [], Counter(), {}

    def progress():
        """The lines that the large jobs still lack."""
        counts = {job: fleet.client.status(job) for job in running}
        running[:] = [job for job in running if not counts[job].is_finished]
        return sum(len(REQUESTS) - counts[job].request_counts.completed for job in running)

    for number in range(FAULTS or len(chaos.faults)):
        chaos.operate()
        left = progress()
        if number % 4 == 1:  # so that faults meet workers at work, however slowly those start
            chaos.wait_until(lambda n=left: progress() < n or not running, f"progress of {running}")
        if len(running) < 2:
            shard_size = (7, 25, 100)[len(chaos.large_jobs) % 3]
            running.append(chaos.submit(REQUESTS, shard_size=shard_size))
            chaos.large_jobs.append(running[-1])
        dealt[chaos.deal(number)] += 1
        if number % 50 == 49:  # so that a long soak fails early
            for job in chaos.out_of_reach():
                if job not in retried and fleet.client.status(job).is_finished:
                    retried[job] = check_job(chaos, job)
            print(f"{number + 1} faults dealt, {len(retried)} jobs checked", flush=True)
    chaos.calm_down()
    for job in chaos.jobs:
        chaos.wait_until(lambda it=job: fleet.client.status(it).is_finished, f"the end of {job}")

    retried |= {job: check_job(chaos, job) for job in chaos.jobs if job not in retried}
    retries = sum(retried.values())
    last_tick = fleet.cli("tick")
    assert last_tick.returncode == 0, last_tick.stderr
    assert not [it.log for it in fleet.processes if "Traceback" in it.log.read_text()]
    events = [event for process in fleet.processes for event in process.events()]
    assert not [event for event in events if event["event"].endswith("_fault")]

    holders = defaultdict(set)
    for claim in (event for event in events if event["event"] == "shard_claimed"):
        holders[claim["job"]].add(claim["worker"])
    damage = Counter(kind for kinds in chaos.damaged.values() for kind in kinds)
    if len(dealt) == len(chaos.faults):
        assert chaos.orphans and all(len(holders[job]) > 1 for job in chaos.orphans)
        assert damage and chaos.strays
    print(f"Seed {SEED}: {dealt.total()} faults of {len(dealt)} kinds, {chaos.strays} stray files")
    print(f"{len(chaos.jobs)} jobs, {len(chaos.large_jobs)} of them large; {retries} retried")
    print(f"Jobs with damage, by kind: {dict(damage)}")
    print(f"{len(fleet.processes)} processes logged {dict(Counter(it['event'] for it in events))}")
