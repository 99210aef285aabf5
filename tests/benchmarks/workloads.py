"""The workloads in ../shared, their models, and the cache of all that is made from them."""

import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from processes import execute, say

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
CACHE = Path(os.environ.get("BENCH_CACHE", Path.home() / ".cache" / "batchmill-bench"))

DENSE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_OPTIONAL_FILES = ("generation_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # its name to the generator
    questions: int
    model: str = DENSE_MODEL

    def scaled(self, factor):
        return replace(self, questions=max(1, round(self.questions * factor)))

    def lines(self):
        options = ("--questions", self.questions, "--model", self.model)
        made = execute(sys.executable, SHARED / "workloads" / "make", self.kind, *options)
        return [json.loads(line) for line in made.stdout.splitlines()]

    def token_ids(self):
        """The file that the rivals' drivers read: `ids` and the output length `n` of each line."""

        def tokenize(path):
            script = '"$0" "$1" "$2" < "$3"'
            program = (sys.executable, SHARED / "peers" / "token_ids.py", model_folder(self.model))
            write_lines(path, self.lines())
            path.write_text(execute("sh", "-c", script, *program, path).stdout)

        # A chat template may print the date.
        return cached(f"ids/{self.name}-{self.questions}-{date.today()}.json", tokenize)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("chat", "chat", 128),
        Workload("fewshot", "fewshot", 128),
        Workload("score", "score", 32),
        Workload("moe", "chat", 64, MIXTURE_MODEL),
    )
}


def require_shared():
    if not (SHARED / "workloads").is_dir() or not (SHARED / "peers").is_dir():
        sys.exit("The benchmarks need ../shared/workloads and ../shared/peers beside the checkout.")


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def model_folder(model):
    """File by file, since some mirrors cannot list a repository."""
    for name in _OPTIONAL_FILES:
        with suppress(EntryNotFoundError):
            hf_hub_download(model, name)
    paths = [hf_hub_download(model, name) for name in _MODEL_FILES]
    return Path(paths[0]).parent


def cached(name, make):
    """The path of a file or folder that `make(path)` writes once. Half-made ones are made anew."""
    path = CACHE / name
    whole = path.with_name(path.name + ".whole")
    if not (whole.exists() and path.exists()):
        say(f"making {path}")
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path)
        whole.touch()
    return path
