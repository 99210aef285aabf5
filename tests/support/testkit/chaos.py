"""The faults that the soak deals to a fleet."""

import random
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

from botocore.exceptions import ClientError

from batchmill.jobs.broker.queues import queue_key
from testkit.fleet import prompts
from testkit.services import eventually

WORKERS = 3
CROWD = 10
_EXPOSED = 3  # how many of the newest large jobs may be damaged
_S3_TROUBLE = {"drop": 1, "throttle": 0.5, "fail": 0.3, "lose_reply": 0.4, "cut_body": 0.4}
_S3_TROUBLE |= {"slow": 0.5, "full": 1}
# Each is part of the keys of one kind of object. Those with a checksum may get a flipped bit too.
_CHECKSUMMED = ("/records/0", "/records/intake", "/shards/", "/lines/", "/job.json")
_DAMAGE = {
    "checkpoint": ["/records/0"],
    "input": ["/shards/", "/shards/", "/records/intake", "/lines/"],
    "progress": ["/leases/", "/leases/", "/state.json", "/summary.json"],
    "description": ["/job.json", "/manifest.json", "/store.json", "/workers/"],
}
_STRAY_NAMES = ("Thumbs.db", ".DS_Store", "notes.txt", "job.json.tmp")


class Chaos:
    """Most faults return at once. Those that last are undone by a timer, so they overlap.

    The seed decides which faults come, and each one's own choices. What they meet is up to timing.
    """

    def __init__(self, fleet, seed):
        self.fleet = fleet
        self.workers = []
        self.jobs = {}  # the requests and options of each
        self.large_jobs = []
        self.orphans = []  # the jobs whose worker was killed while it held them
        self.damaged = defaultdict(set)  # the kinds of object, by job
        self.strays = 0
        self._seed = seed
        self._dice = random.Random(seed)
        self._s3_dice = random.Random(seed)
        self._timers = []
        self._s3_faults = {}
        self._assassins = []
        self._to_restore = []
        self.faults = {
            "kill": lambda: self._victim().kill(),
            "kill a holder": self._kill_holder,
            "sigterm": lambda: self._victim().terminate(),
            "pause": self._pause,
            "kill in assembly": lambda: self._assassins.append(True),
            "restart redis": lambda: (fleet.redis.kill(), fleet.redis.start()),
            "flush redis": fleet.redis.client.flushall,
            "double the tasks": self._double_tasks,
            "hub outage": self._cut_hub,
            "branch moves": self._move_branch,
            "extra tick": lambda: fleet.start("tick"),
            "stray files": self._strew,
            "crowd": self._crowd,
            **{f"damage {name}": partial(self._damage, it) for name, it in _DAMAGE.items()},
            **{f"s3 {kind}": partial(self._spoil_s3, kind, it) for kind, it in _S3_TROUBLE.items()},
        }
        fleet.proxy.rule = self._rule

    def deal(self, number):
        """Each round has every kind of fault once. Returns this one's name."""
        round, place = divmod(number, len(self.faults))
        names = sorted(self.faults)
        random.Random(f"{self._seed} round {round}").shuffle(names)
        self._dice = random.Random(f"{self._seed} fault {number}")
        time.sleep(self._dice.uniform(0, 0.5))
        self.faults[names[place]]()
        return names[place]

    def submit(self, requests, **options):
        job = self.fleet.submit(requests, f"job-{len(self.jobs)}", **options)
        self.jobs[job] = requests, options
        return job

    def operate(self):
        """What an operator owes: new workers, and the input of a job whose shard is damaged."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < WORKERS:
            self.workers.append(self.fleet.worker(ECHO_RATE=60, ECHO_ROOM=64))
        while self._to_restore and self._to_restore[0][0] < time.monotonic():
            _, job = self._to_restore.pop(0)
            requests, options = self.jobs[job]
            self.fleet.submit(requests, job, **options)

    def wait_until(self, condition, what):
        def is_met():
            self.operate()
            return condition() or time.sleep(0.15)

        eventually(is_met, timeout=300, what=what)

    def out_of_reach(self):
        """The jobs that will get no more damage, and wait for no repair."""
        exposed = {*self.large_jobs[-_EXPOSED:], *(job for _, job in self._to_restore)}
        return [job for job in self.jobs if job not in exposed]

    def calm_down(self):
        self.wait_until(lambda: not self._to_restore, "the restoring of inputs")
        for timer in self._timers:
            timer.join()
        self.fleet.proxy.heal()

    def _kill_holder(self):
        gate = f"gate-{len(self.jobs)}"
        job = self.submit(prompts(2, special={2: f"!gate {gate}"}))
        self.wait_until(lambda: self.fleet.completed(job), f"a line of {job}")
        for worker in self.workers:
            if any(claim["job"] == job for claim in worker.events("shard_claimed")):
                worker.kill()
                worker.wait()
        self.fleet.open_gate(gate)
        self.orphans.append(job)

    def _crowd(self):
        for _ in range(CROWD):
            requests = prompts(self._dice.randint(1, 3), self._dice.choice(["echo", "other"]))
            self.submit(requests, seed=self._dice.randrange(1000))

    def _objects(self, job):
        """The addresses of a job's objects, and of those that all jobs share."""
        store = self.fleet.store
        folders = [f"{store}/{it}" for it in (f"jobs/{job}", "workers", "index/active")]
        found = [f"{folder}/{key}" for folder in folders for key in self.fleet.s3.keys(folder)]
        return [*found, f"{store}/store.json"]

    def _strew(self):
        s3, objects = self.fleet.s3, self._objects(self.large_jobs[-1])
        for address in self._dice.choices([it for it in objects if ".bak" not in it], k=3):
            folder = address.rsplit("/", self._dice.randint(1, 2))[0]
            if f"{folder}/".startswith(f"{self.fleet.store}/"):
                s3.put(f"{folder}/{self._dice.choice(_STRAY_NAMES)}", self._dice.randbytes(50))
            with suppress(ClientError):  # it has been deleted meanwhile
                s3.put(f"{address}.bak", s3.get(address))
            self.strays += 2

    def _damage(self, kinds):
        """It hits the first kind of which a recent job has an object."""
        for kind in self._dice.sample(kinds, len(kinds)):
            for job in reversed(self.large_jobs[-_EXPOSED:]):
                found = [it for it in self._objects(job) if _is_of_kind(it, kind)]
                if found and self._spoil(self._dice.choice(found), kind in _CHECKSUMMED):
                    self.damaged[job].add(kind)
                    if kind == "/shards/":
                        self._to_restore.append((time.monotonic() + 3, job))
                    return

    def _spoil(self, address, has_checksum):
        """The write is conditional, so that it brings no deleted object back."""
        s3 = self.fleet.s3
        where = {"Bucket": s3.bucket, "Key": s3.key_of(address)}
        with suppress(ClientError):
            found = s3.client.get_object(**where)
            data = found["Body"].read()
            spoilt = [b"", data[:-40], self._dice.randbytes(len(data))]
            if has_checksum and data:
                at = self._dice.randrange(len(data))
                spoilt.append(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            s3.client.put_object(**where, Body=self._dice.choice(spoilt), IfMatch=found["ETag"])
            return True
        return False

    def _later(self, undo):
        self._timers.append(threading.Timer(self._dice.uniform(0.5, 3), undo))
        self._timers[-1].start()

    def _victim(self):
        """One that has got as far as working, if there is one."""
        order = self._dice.sample(self.workers, WORKERS)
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
        (self.fleet.hub / "next").write_text(f"commit{self._dice.randrange(10**6)}")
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
            if self._s3_dice.random() < share and (kind != "full" or call.method == "PUT"):
                return time.sleep(0.3) if kind == "slow" else kind
        return None


def _is_of_kind(address, kind):
    is_stray = address.endswith((".bak", *_STRAY_NAMES))
    is_spare = kind == "/job.json" and "/work/" in address  # with both gone, the options are lost
    return kind in address and not is_stray and not is_spare
