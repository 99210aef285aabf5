"""One part of the check, in a process of its own. Findings are written as they are made, a JSON
object a line, so that a crash or a timeout loses none. A part fails by raising."""

import gc
import json
import logging
import os
import sys
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch
from shapes import config_of, write_model

from batchmill import kernels
from batchmill.kernels.select import choose_device
from batchmill.worker.bench.measure import Bench, describe
from batchmill.worker.bench.workloads import standard_workloads, time_workloads
from batchmill.worker.engine.settings import Machine
from batchmill.worker.engine.startup import start_engine
from testkit.generations import bits, greedy, tokens, varied_generations
from testkit.waiting import forbid_waiting

FINISHING_SECONDS = 5


class Part:
    def __init__(self, folder, deadline, device, toy):
        self.folder, self.deadline, self.toy = Path(folder), deadline, toy
        self.device = choose_device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.requests = 4 if toy else 256

    def note(self, **findings):
        with (self.folder / "findings.jsonl").open("a") as file:
            print(json.dumps(findings), file=file)

    def note_runs(self, rows):
        runs = []
        for row in rows:
            runs.append(row)
            self.note(runs=runs)

    def model(self, name):
        return write_model(self.folder / "model", config_of(name, self.toy), self.device)

    def machine(self, **options):
        is_built = any(Path(kernels.__file__).parent.glob("cpu/_portable.*"))
        backend = "auto" if self.device.type == "cuda" or is_built else "reference"
        return Machine(str(self.device), backend, threads=1 if self.toy else None, **options)

    def seconds_left(self):
        return 0 if self.toy else self.deadline - time.time() - FINISHING_SECONDS


class Warnings(logging.Handler):
    """A replaced kernel, a failed capture and a shortage of memory each fail the part."""

    def __init__(self, part):
        super().__init__(logging.WARNING)
        self.part, self.messages = part, []

    def emit(self, record):
        self.messages.append(record.getMessage())
        self.part.note(warnings=self.messages)


def host(part):
    packages = ("torch", "triton", "numpy", "safetensors", "tokenizers", "transformers", "pytest")
    if part.device.type == "cuda":
        card = torch.cuda.get_device_properties(part.device)
        part.note(gpu=card.name, gpus=torch.cuda.device_count(), cuda=torch.version.cuda)
        part.note(capability=[card.major, card.minor], gpu_memory_gb=card.total_memory >> 30)
    part.note(python=sys.version, versions={name: metadata.version(name) for name in packages})


def invariance(part, model, quantize):
    """Starting an engine checks each kernel against the reference, at this model's shapes."""
    folder = part.model(model)
    generations = varied_generations(output_tokens=8 if part.toy else 40)

    def start(graphs=False, overlap=False, **options):
        options = {"kv_cache_mb": 256, "graphs": graphs, "overlap": overlap} | options
        return start_engine(folder, part.machine(**options), quantize)

    def among(engine, crowd):
        others = [greedy(tokens(24, seed), 20 + seed % 30) for seed in range(100, 100 + crowd)]
        return bits(engine.generate(others + generations))[crowd:]

    engine, environment = start()
    part.note(environment=asdict(environment))
    expected = []
    for generation in generations:
        expected += bits(engine.generate([generation]))
        engine.scheduler.prefixes.clear()

    crowd = 20 if part.toy else 400  # on the way up and down, the steps take every tile shape
    equal = {"batched": among(engine, crowd) == expected, "cached": among(engine, 0) == expected}
    engine.scheduler.prefixes.clear()
    engine.scheduler.token_budget = 19
    equal["chunked, reordered"] = bits(engine.generate(generations[::-1]))[::-1] == expected
    part.note(equal_bits=equal)
    for name, options in [("graphs", {}), ("graphs, overlap", {"overlap": True})]:
        del engine
        gc.collect()  # a graph that is destroyed during a capture spoils it
        engine, _ = start(graphs=True, **options)
        equal[name] = among(engine, crowd) == among(engine, 0) == expected
        part.note(equal_bits=equal)
    assert all(equal.values()), equal

    engine.scheduler.prefixes.clear()
    forbid_waiting(engine, part.device)
    among(engine, crowd)
    part.note(launches_without_waiting=True)


def ranks(part, model):
    if part.device.type == "cuda" and torch.cuda.device_count() < part.device.index + 2:
        part.note(skipped=f"there is no GPU after {part.device}")
        return
    folder, scores = part.model(model), []
    generations = [greedy(tokens(200, seed), 20, prompt_logprobs=0) for seed in range(4)]
    for count in (1, 2):
        machine = part.machine(tensor_parallel=count, kv_cache_mb=256, graphs=True, overlap=True)
        engine, _ = start_engine(folder, machine)
        outcomes = engine.generate(generations)
        scores.append(torch.tensor([s.logprob for o in outcomes for s in o.prompt_scores]))
    difference = float((scores[0] - scores[1]).abs().mean())
    repeats = bits(engine.generate(generations[:1])) == bits(outcomes[:1])
    part.note(mean_logprob_difference=difference, equal_bits={"alone": repeats})
    assert difference < 0.05 and repeats


def speed(part, quantize):
    bench = Bench(part.model("llama"), part.machine(), quantize)
    part.note(**bench.facts)
    part.note_runs(bench.run(part.requests, part.seconds_left()))


def transformers_speed(part):
    import transformers

    settings = config_of("llama", part.toy)
    config = transformers.AutoConfig.for_model(**settings)
    with part.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    wanted = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    options = {}
    if part.toy:  # it would size its cache from all the free memory
        sizes = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
        options["continuous_batching_config"] = sizes

    def generate(prompts, count):
        unfinished = {manager.add_request(prompt, max_new_tokens=count) for prompt in prompts}
        while unfinished:
            result = manager.get_result(timeout=1)
            assert result or manager.is_running(), "its thread has died"
            if result and result.is_finished():
                assert len(result.generated_tokens) == count, result.error
                unfinished.remove(result.request_id)

    # One manager serves all the runs, so that its setting up is not timed, as ours is not.
    with model.continuous_batching_context_manager(wanted, timeout=5, **options) as manager:
        part.note(attention=model.config._attn_implementation)
        limits = config.vocab_size, config.max_position_embeddings, part.seconds_left()
        timings = time_workloads(standard_workloads(part.requests), generate, *limits)
        part.note_runs(map(describe, timings))


def main():
    order = json.loads(sys.argv[1])
    logging.basicConfig()
    part = Part(**order["part"])
    logging.getLogger("batchmill").addHandler(Warnings(part))
    globals()[order["function"]](part, **order["arguments"])
    os._exit(0)  # NCCL can hang in an orderly exit while graphs hold on to it


if __name__ == "__main__":
    main()
