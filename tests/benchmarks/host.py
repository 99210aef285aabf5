"""What the host's Python carries when the device costs nothing.

This process is the runner, on a folder store. Its engine is stubbed_engine.py, set up as for a
large GPU. The figures are upper bounds for a real card, whose kernels take time to launch.
The store is under TMPDIR: with log-probabilities, a disk slower than 100 MB/s is the limit.
"""

import json
import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil
from cache import DENSE_MODEL, cached, model_folder
from processes import BenchmarkError
from random_prose import RandomProse
from report import Report, add_choices, argument_parser
from tokenizers import Tokenizer

from batchmill.jobs.client import Client
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import OUTPUT
from batchmill.jobs.state.progress import ProgressReader
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.runner.context import LOCAL, WorkerContext
from batchmill.worker.runner.runner import Runner
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel

ENGINE = (sys.executable, "-P", str(Path(__file__).with_name("stubbed_engine.py")))
# The cache holds half a million tokens, about what an H100 has room for beside an 8B model.
MACHINE = MachineOptions(
    device="cpu", threads=1, max_sequences=1024, max_batch_tokens=8192, kv_cache_mb=64, overlap=True
)
_TEMPLATE_TOKENS = 30  # that SmolLM2's chat template puts around a message


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    output_tokens: int
    settings: dict
    is_prose: bool = True


GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}
LOADS = {
    "greedy": Load(5000, 64, 200, GREEDY),
    "sampled": Load(5000, 64, 200, SAMPLED),
    "logprobs": Load(2048, 64, 200, GREEDY | {"logprobs": True, "top_logprobs": 20}),
    "penalty": Load(2048, 64, 200, SAMPLED | {"frequency_penalty": 0.5, "stop": "\n\nQuestion:"}),
    "prompts": Load(12_000, 586, 1, GREEDY),
    "rare-words": Load(3000, 586, 1, GREEDY, is_prose=False),
}


def write_narrow_model(folder):
    """SmolLM2's tokenizer and context, on one narrow layer. Its weights are never used."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    source = model_folder(DENSE_MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(source, **sizes, **heads)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def write_input(path, model, load, prose):
    fixed = {"model": str(model), "max_tokens": load.output_tokens, "ignore_eos": True}
    with path.open("w") as file:
        for number in range(load.requests):
            text = prose.text(load.prompt_tokens - _TEMPLATE_TOKENS, load.is_prose)
            body = {"messages": [{"role": "user", "content": text}], **fixed, **load.settings}
            line = {"custom_id": f"request-{number}", "method": "POST"}
            file.write(json.dumps(line | {"url": "/v1/chat/completions", "body": body}) + "\n")


def clocks(engine):
    """The wall clock, and the CPU seconds of this process, of the engine and of the machine."""
    machine = psutil.cpu_times()
    busy = machine.user + machine.nice + machine.system + machine.steal
    return time.perf_counter(), time.process_time(), sum(engine.cpu_times()[:2]), busy


def measure(model, source):
    """Each load has a new runner and engine, so it finds every cache empty."""
    client = Client(source.with_name("store"))
    with closing(EngineServer(MACHINE, ENGINE)) as server:
        server.load(PinnedModel(str(model), server.pin(str(model))), lambda: False)
        (engine,) = psutil.Process().children()
        submitted_at = time.perf_counter()
        job = catalog.load(client.store, client.submit(source))
        context = WorkerContext("host", client.store, client.settings, "default", mode=LOCAL)
        before = clocks(engine)
        Runner(context, server).drain()
        after = clocks(engine)
        manifest = end_job(client, ProgressReader(client.store, job).snapshot())
        assembled_at = time.perf_counter()
    if manifest is None or manifest.request_counts.completed != job.total:
        raise BenchmarkError("some requests were not answered")
    seconds, runner, engine, busy = (end - start for start, end in zip(before, after, strict=True))
    return {
        "seconds": seconds,
        "submission_seconds": before[0] - submitted_at,
        "assembly_seconds": assembled_at - after[0],
        "runner_cpu_seconds": runner,
        "engine_cpu_seconds": engine,
        "foreign_cores": round(max(busy - runner - engine, 0) / seconds, 2),
        "output_bytes": manifest.files[OUTPUT].bytes,
        "requests": job.total,
        "prompt_tokens": manifest.usage.prompt_tokens,
        "output_tokens": manifest.usage.completion_tokens,
    }


def row(name, figures):
    requests, seconds = figures["requests"], figures["seconds"]
    unit = "token" if figures["output_tokens"] > requests else "request"
    count = figures["output_tokens"]
    whole = seconds + figures["submission_seconds"] + figures["assembly_seconds"]
    return {
        "load": name,
        "tokens in, out": f"{figures['prompt_tokens'] / requests:.0f}, {count / requests:.0f}",
        "rate": f"{count / seconds:,.0f} {unit}s/s",
        "runner's CPU": f"{figures['runner_cpu_seconds'] / count * 1e6:.1f} µs a {unit}",
        "engine's CPU": f"{figures['engine_cpu_seconds'] / count * 1e6:.1f} µs a {unit}",
        "stored": f"{figures['output_bytes'] / seconds / 1e6:.0f} MB/s",
        "with submission and assembly": f"{count / whole:,.0f} {unit}s/s",
    }


def main():
    parser = argument_parser(__doc__, "host")
    add_choices(parser, "--loads", LOADS)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the requests")
    options = parser.parse_args()
    with Report(options.report, options.scale) as report:
        model = cached("narrow-SmolLM2", write_narrow_model)
        prose = RandomProse(Tokenizer.from_file(str(model / "tokenizer.json")))
        for name in options.loads:
            load = LOADS[name]._replace(
                requests=max(round(LOADS[name].requests * options.scale), 1)
            )
            with report.attempt(name), tempfile.TemporaryDirectory() as folder:
                source = Path(folder) / "input.jsonl"
                write_input(source, model, load, prose)
                figures = measure(model, source)
                report.record(name, figures)
                report.add_row(row(name, figures))


if __name__ == "__main__":
    main()
