"""The check's report. It is saved after each part, so that a killed command leaves one."""

import json
import threading
import time

WORKLOADS = {"distinct", "shared-prefix"}
PASSING = {"passed", "cut short", "skipped"}
SPEED = (
    "{weights} {name}, {requests} x {shared_tokens}+{prompt_tokens} in and {output_tokens} out: "
    "{output_tokens_per_second:,.0f} tokens/s, {share_of_roofline:.0%} of the roofline"
)
RATIO = "; {times_transformers:.1f} times transformers ({attention})"
RATIO += ", at {compared_at_output_tokens} out"


class Report:
    def __init__(self, path):
        self.path = path
        self.content = {"format": 1, "passed": False, "finished": False, "toy": False, "parts": {}}
        self._began, self._lock = time.time(), threading.Lock()

    def add(self, name, result):
        result = result | {"status": verdict(result)}
        with self._lock:
            self.content["parts"][name] = result
            self._save()
            print(f"{name:31} {result['status']:10}{result['seconds']:5.0f} s", flush=True)
        return result

    def finish(self):
        statuses = {part["status"] for part in self.content["parts"].values()}
        self.content |= {"finished": True, "passed": statuses <= PASSING}
        self._save()

    def _save(self):
        self.content |= {
            "seconds": time.time() - self._began,
            "speed": compare(self.content["parts"]),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}")
        draft.write_text(json.dumps(self.content, indent=1))
        draft.replace(self.path)


def verdict(result):
    """A benchmark may run out of time at its full size, once it has timed those of `bench`."""
    if "warnings" in result:
        return "failed"
    if "skipped" in result:
        return "skipped"
    timed = {run["name"] for run in result.get("runs", [])}
    if result["status"] == "timed out" and timed >= WORKLOADS:
        return "cut short"
    return result["status"]


def compare(parts):
    """Each workload at the largest scale reached, and the ratio at the largest that both did."""

    def job(run):
        return run["name"], run["prompt_tokens"], run["output_tokens"]

    rival = {job(run): run for run in parts.get("speed transformers", {}).get("runs", [])}
    rows = {}
    for part in parts.values():
        for run in part.get("runs", []) if "weights" in part else []:
            row = rows.setdefault((part["weights"], run["name"]), {"weights": part["weights"]})
            row |= run
            if job(run) in rival:
                row["times_transformers"] = rival[job(run)]["seconds"] / run["seconds"]
                row["attention"] = parts["speed transformers"].get("attention")
                row["compared_at_output_tokens"] = run["output_tokens"]
    return list(rows.values())


def summarize(content):
    for row in content["speed"]:
        print((SPEED + RATIO if "times_transformers" in row else SPEED).format(**row))
    if content["toy"]:
        print("This ran at toy size: it proves nothing about a GPU, and its figures mean nothing.")
