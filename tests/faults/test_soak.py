"""Random faults, one upon another, while jobs keep coming. `make soak` runs the long form."""

import os
import random
import signal
import threading
import time
from collections import Counter
from functools import partial

import pytest

from batchmill.jobs import Manifest
from batchmill.jobs.queue import queue_key
from testkit.fleet import essence, folder_records, prompts, quiet_run
from testkit.services import eventually

FAULTS = int(os.environ.get("SOAK_FAULTS", 15))
SEED = int(os.environ.get("SOAK_SEED", 1))
WORKERS = 3
REQUESTS = [*prompts(300, special={5: "!fail context_length_exceeded"}), "{", *prompts(1)]
REQUESTS += [it | {"custom_id": f"b{n}"} for n, it in enumerate(prompts(60, model="other"))]


class Chaos:
    """Each fault returns at once. Those that last are undone by a timer, so they overlap."""

    def __init__(self, fleet, dice):
        self.fleet = fleet
        self.dice = dice
        self.workers = []
        self._timers = []
        self._s3_faults = {}
        self._assassins = []
        fleet.proxy.rule = self._rule

    def faults(self):
        trouble = {"drop": 1, "throttle": 0.5, "fail": 0.3, "lose_reply": 0.4, "cut_body": 0.4}
        return {
            "kill": lambda: self._victim().kill(),
            "sigterm": lambda: self._victim().terminate(),
            "pause": self._pause,
            "kill in assembly": lambda: self._assassins.append(True),
            "restart redis": lambda: (self.fleet.redis.kill(), self.fleet.redis.start()),
            "flush redis": self.fleet.redis.client.flushall,
            "double the tasks": self._double_tasks,
            "hub outage": self._cut_hub,
            "branch moves": self._move_branch,
            "extra tick": lambda: self.fleet.start("tick"),
            **{
                f"s3 {kind}": partial(self._spoil_s3, kind, share)
                for kind, share in (trouble | {"slow": 0.5, "full": 1}).items()
            },
        }

    def replace_the_dead(self):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < WORKERS:
            self.workers.append(self.fleet.worker(ECHO_RATE=60, ECHO_ROOM=64))

    def calm_down(self):
        for timer in self._timers:
            timer.join()
        self.fleet.proxy.heal()

    def _later(self, undo):
        self._timers.append(threading.Timer(self.dice.uniform(0.5, 3), undo))
        self._timers[-1].start()

    def _victim(self):
        """One that has got as far as working, if there is one."""
        order = self.dice.sample(self.workers, WORKERS)
        return max(order, key=lambda it: it.poll() is None and bool(it.events("shard_claimed")))

    def _pause(self):
        victim = self._victim()
        victim.send_signal(signal.SIGSTOP)
        self._later(partial(victim.send_signal, signal.SIGCONT))

    def _double_tasks(self):
        server, key = self.fleet.redis.client, queue_key("default")
        for message in server.lrange(key, 0, -1):
            server.lpush(key, message)

    def _cut_hub(self):
        (self.fleet.hub / "down").touch()
        self._later(partial((self.fleet.hub / "down").unlink, missing_ok=True))

    def _move_branch(self):
        (self.fleet.hub / "next").write_text(f"commit{self.dice.randrange(10**6)}")
        (self.fleet.hub / "next").replace(self.fleet.hub / "revision")

    def _spoil_s3(self, kind, share):
        self._s3_faults[kind] = share
        self._later(partial(self._s3_faults.pop, kind, None))

    def _rule(self, call):
        if self._assassins and call.method == "PUT" and call.path.endswith("/errors.jsonl"):
            self._assassins.clear()
            for worker in self.workers:
                worker.kill()
            return "drop"
        for kind, share in list(self._s3_faults.items()):
            if random.random() < share and (kind != "full" or call.method == "PUT"):
                return time.sleep(0.3) if kind == "slow" else kind
        return None


def _less_revisions(records, manifest):
    """Fails unless all of a model's answers come from the one revision that the manifest names."""
    origins = {entry.model: entry for entry in manifest.provenance}
    assert len(origins) == len(manifest.provenance)
    records = essence(records)
    for body in (record["response"]["body"] for record in records if not record["error"]):
        origin, (choice,) = origins[body["model"]], body["choices"]
        assert body.pop("system_fingerprint") == origin.system_fingerprint
        revision, choice["text"] = choice["text"].split()
        assert revision == origin.revision
    return records


@pytest.mark.timeout(600 + 10 * FAULTS)
def test_no_line_is_lost_doubled_or_changed(fleet, tmp_path):
    quiet_run(REQUESTS, tmp_path / "quiet")
    first = Manifest.model_validate_json((tmp_path / "quiet/manifest.json").read_text())
    expected = _less_revisions(folder_records(tmp_path / "quiet"), first)
    assert len(expected) == len(REQUESTS)
    dice = random.Random(SEED)
    chaos, jobs, running, dealt = Chaos(fleet, dice), [], [], Counter()
    faults = chaos.faults()

    def supervise():
        time.sleep(0.2)
        chaos.replace_the_dead()
        running[:] = [job for job in running if not fleet.client.status(job).is_finished]
        return running

    for number in range(FAULTS):
        if len(supervise()) < 2:
            jobs.append(fleet.submit(REQUESTS, shard_size=(7, 25, 100)[len(jobs) % 3]))
            running.append(jobs[-1])
        if number % 4 == 0:  # so that faults meet workers at work, however slowly those start
            before = sum(map(fleet.completed, jobs[-3:]))
            eventually(lambda n=before: not supervise() or sum(map(fleet.completed, jobs[-3:])) > n)
        time.sleep(dice.uniform(0, 0.6))
        name = dice.choice(sorted(faults))
        faults[name]()
        dealt[name] += 1
    chaos.calm_down()
    eventually(lambda: not supervise(), timeout=300)

    for job in jobs:
        assert _less_revisions(fleet.finish(job), fleet.client.status(job)) == expected
    seen = Counter(event["event"] for process in fleet.processes for event in process.events())
    assert not [event for event in seen if event.endswith("_fault")]
    print(f"Seed {SEED}: {len(jobs)} jobs of {len(REQUESTS)} lines through {dict(dealt)}")
    claims = [claim for process in fleet.processes for claim in process.events("shard_claimed")]
    print(f"{sum(claim['attempt'] > 1 for claim in claims)} claims followed a lapsed lease")
    print(f"{len(fleet.processes)} processes logged {dict(seen)}")
