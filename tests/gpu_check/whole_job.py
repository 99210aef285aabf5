"""`batchmill run` itself, as a user runs it: known values, sampling, a schema and a resume."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import jsonschema
import torch
from checkpoints import small_checkpoint

from batchmill.jobs import BatchmillError, Client
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.forward import prompt_logprobs, random_tokens, transformers_model
from testkit.quantizers import FORMATS, quantize_model

FLOAT32_ERROR = 0.005  # in any log-probability
HALF_ERROR = 0.1  # in their mean: rounding may send a token to another expert
TIE = 2 * FLOAT32_ERROR  # between the two best logits, below which either token may win
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2, 3]}},
    "required": ["a"],
    "additionalProperties": False,
}
PR_SET_PDEATHSIG = 1
SAMPLINGS = [
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"n": 2, "min_p": 0.02},
]
LINE_FAULTS = {"invalid_json", "invalid_request", "unsupported_parameter"}


def run(part, folder=None):
    if folder:
        folder = plain = Path(folder)
    else:
        source = small_checkpoint(part, "mixtral", torch_dtype="float16")
        folder, plain = quantize_model(source, part.new_folder(), *FORMATS["awq"])
    is_slow = part.device.type == "cpu" and part.backend != "cpu"
    known = folder / "expected.json"
    cases = json.loads(known.read_text())["cases"] if known.exists() else _cases(plain, is_slow)
    part.note(expected_from="expected.json" if known.exists() else "transformers")

    exact = Job(part, folder, _scored(cases) + _greedy(cases), "--dtype=float32").finish()
    error = float(_errors(cases, exact).max())
    part.note(float32_error=error)
    assert error <= FLOAT32_ERROR
    _check_greedy(cases, exact)

    # The job must last long enough to be killed: so many lines, of up to so many tokens.
    sampled = (4, 4) if is_slow else (96, 16) if part.device.type == "cpu" else (256, 48)
    lines = _scored(cases) + _sampled(*sampled) + _formatted()
    whole = Job(part, folder, lines)
    answers = whole.finish()
    error = float(_errors(cases, answers).mean())
    part.note(provenance=whole.manifest["provenance"], mean_error=error)
    assert error <= HALF_ERROR
    jsonschema.validate(json.loads(answers["schema"][0]["text"]), SCHEMA)
    starts = {choices[0]["token_ids"][0] for name, choices in answers.items() if "sampled" in name}
    assert len(starts) > 1, "every seed drew the same token"

    resumed = Job(part, folder, lines, "--shard-size=2")
    job_id, kept = resumed.kill_midway("--max-batch-tokens=" + ("64" if is_slow else "8"))
    is_equal = resumed.finish() == answers
    part.note(lines=len(lines), kept_at_the_kill=len(kept), equal_bits={"resumed": is_equal})
    assert 0 < len(kept) < len(lines) and resumed.manifest["id"] == job_id
    assert all(record in resumed.records for record in kept) and is_equal

    if part.requests:
        own = Job(part, folder, Path(part.requests))
        answers = own.finish(allowed_errors=LINE_FAULTS)
        counts = {name: own.manifest[name] for name in ("request_counts", "error_counts")}
        part.note(own_requests=counts | {"answers": dict(list(answers.items())[:10])})
        assert answers


class Job:
    def __init__(self, part, model, lines, *options):
        folder = part.new_folder()
        self.out, self.backend, source = folder / "out", part.backend, lines
        if isinstance(lines, list):
            source = folder / "input.jsonl"
            source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        self.command = [sys.executable, "-P", "-m", "batchmill.jobs.cli", "run", source, *options]
        self.command += [f"--out={self.out}", f"--model={model}", f"--device={part.device}"]
        self.command += [f"--backend={part.backend}", "--no-fallback", "--kv-cache-mb=256"]
        self.command += ["--threads=1"] * part.toy  # other parts run beside it

    def finish(self, allowed_errors=frozenset()):
        """The choices of each line that succeeded, by its id."""
        status = subprocess.run(self.command, check=False).returncode
        assert status in (0, 3), f"the run ended with status {status}"
        self.manifest = json.loads((self.out / "manifest.json").read_text())
        self.records, errors = (_read(self.out / f"{name}.jsonl") for name in ("output", "errors"))
        assert {record["error"]["code"] for record in errors} <= allowed_errors, errors
        numbers = {(record.get("source"), record["line"]) for record in self.records + errors}
        assert (
            len(numbers) == len(self.records + errors) == self.manifest["request_counts"]["total"]
        )
        assert {entry["backend"] for entry in self.manifest["provenance"]} == {self.backend}
        return {r["custom_id"]: r["response"]["body"]["choices"] for r in self.records}

    def kill_midway(self, *options):
        """Kill all its processes after the first checkpoint. Returns its id and its records."""
        process = subprocess.Popen(
            [*self.command, *options], process_group=0, preexec_fn=_die_with_parent
        )
        client, begun = Client(store=str(self.out / ".batchmill")), []
        while not begun:
            assert process.poll() is None, "it ended before it could be killed"
            time.sleep(0.02)
            with suppress(BatchmillError):  # there is no store yet
                begun = [job.id for job in client.jobs() if job.request_counts.completed]
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return begun[0], list(client.results(begun[0], partial=True))


def _die_with_parent():
    """In a group of its own, the job would outlive a part that is killed, and keep the GPU."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _scored(cases):
    settings = {"echo": True, "logprobs": 0, "max_tokens": 0}
    return [
        {"custom_id": f"scored-{i}", "prompt": c["prompt"]} | settings for i, c in enumerate(cases)
    ]


def _greedy(cases):
    settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return [
        {"custom_id": f"greedy-{i}", "prompt": c["prompt"], "max_tokens": len(c["greedy"])}
        | settings
        for i, c in enumerate(cases)
    ]


def _sampled(count, longest):
    settings = {"prompt": "The", "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    return [
        {"custom_id": f"sampled-{i}", "max_tokens": 1 + i % longest} | SAMPLINGS[i % 4] | settings
        for i in range(count)
    ]


def _formatted():
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    return [{"custom_id": "schema", "prompt": "JSON:", "max_tokens": 100, "response_format": form}]


def _errors(cases, answers):
    found = (answers[f"scored-{i}"][0]["logprobs"]["token_logprobs"] for i in range(len(cases)))
    return torch.cat([
        (torch.tensor(scores[1:]) - torch.tensor(case["prompt_logprobs"][1:])).abs()
        for case, scores in zip(cases, found, strict=True)
    ])  # fmt: skip


def _check_greedy(cases, answers):
    for index, case in enumerate(cases):
        found = answers[f"greedy-{index}"][0]["token_ids"]
        for ours, theirs, margin in zip(found, case["greedy"], case["greedy_margin"], strict=True):
            if ours != theirs:
                assert margin < TIE, (found, case["greedy"])
                break


@torch.no_grad()
def _cases(folder, is_slow):
    """What expected.json would hold, from transformers in float32."""
    model, cases = transformers_model(folder), []
    known = load_tokenizer(folder).size  # the engine never chooses an id that has no text
    for length in (8, 40) if is_slow else (8, 40, 140):
        prompt, greedy, margins = random_tokens(length, seed=length), [], []
        for _ in range(3 if is_slow else 16):
            logits = model(torch.tensor([prompt + greedy])).logits[0]
            best = logits[-1, :known].topk(2)
            greedy.append(int(best.indices[0]))
            margins.append(float(best.values[0] - best.values[1]))
        scores = [None, *prompt_logprobs(logits[:length], prompt).tolist()]
        cases.append(
            {
                "prompt": prompt,
                "prompt_logprobs": scores,
                "greedy": greedy,
                "greedy_margin": margins,
            }
        )
    return cases
