"""Timing Batchmill as a user runs it."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from processes import BenchmarkError, execute
from workloads import write_lines

BATCHMILL = Path(sys.executable).with_name("batchmill")
PRECISIONS = {
    "float32": ("--dtype", "float32"),
    "default": (),
    "int8": ("--quantize", "int8", "--kv-dtype", "int8"),
    "int8-weights": ("--quantize", "int8"),
    "int4": ("--quantize", "int4", "--kv-dtype", "int8"),
    "fp8": ("--quantize", "fp8", "--kv-dtype", "int8"),
}


@dataclass
class Job:
    """A finished job, and the command that ran it."""

    manifest: dict
    bodies: list
    wall_seconds: float
    peak_bytes: int
    foreign_cores: float

    @classmethod
    def read(cls, manifest, output, finished):
        bodies = [json.loads(line)["response"]["body"] for line in output.splitlines()]
        measured = (finished.seconds, finished.peak_bytes, finished.foreign_cores)
        return cls(json.loads(manifest), bodies, *measured)

    @property
    def seconds(self):
        """The whole command, less the time in which it only waited for the model to load."""
        return self.wall_seconds - self.manifest["timing"]["load_seconds"]

    def tokens(self, kind):
        return sum(body["usage"][f"{kind}_tokens"] for body in self.bodies)

    @property
    def computed_prompt_tokens(self):
        return self.tokens("prompt") - self.manifest["usage"]["cached_tokens"]

    def equal_answers(self, other):
        pairs = zip(self.bodies, other.bodies, strict=True)
        return sum(mine["choices"] == theirs["choices"] for mine, theirs in pairs)

    def figures(self):
        return {
            "seconds": round(self.seconds, 2),
            "wall_seconds": round(self.wall_seconds, 2),
            "prompt_tokens": self.tokens("prompt"),
            "computed_prompt_tokens": self.computed_prompt_tokens,
            "output_tokens": self.tokens("completion"),
            "peak_bytes": self.peak_bytes or None,
            "foreign_cores": self.foreign_cores,
            "timing": self.manifest["timing"],
            "provenance": self.manifest["provenance"],
        }


def run(lines, *options, command=BATCHMILL, watch_memory=False):
    """`batchmill run` into a new folder, so that nothing is resumed."""
    with tempfile.TemporaryDirectory() as folder:
        requests, out = Path(folder) / "requests.jsonl", Path(folder) / "out"
        write_lines(requests, lines)
        arguments = ("run", requests, "--out", out, *options)
        finished = execute(command, *arguments, watch_memory=watch_memory)
        files = [(out / name).read_bytes() for name in ("manifest.json", "output.jsonl")]
    job = Job.read(*files, finished)
    check_output_tokens("batchmill", job.tokens("completion"), lines)
    return job


def prompt_logprobs(model, ids, precision):
    """The log-probability of each token but the first, and the job that gave them."""
    line = {"model": model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1}
    job = run([{**line, "temperature": 0, "ignore_eos": True}], *PRECISIONS[precision])
    return job.bodies[0]["choices"][0]["logprobs"]["token_logprobs"][1:-1], job


def one_line(model):
    body = {"model": model, "messages": [{"role": "user", "content": "Name a prime number."}]}
    return [{**body, "max_tokens": 16, "temperature": 0, "ignore_eos": True}]


def check_output_tokens(engine, produced, lines):
    """The workloads fix each answer's length, so that all engines do the same work."""
    asked = sum(line.get("body", line)["max_tokens"] for line in lines)
    if produced != asked:
        raise BenchmarkError(f"{engine} produced {produced:,} output tokens, not {asked:,}")
