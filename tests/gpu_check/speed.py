"""Whole jobs on all of Llama-3-8B's shape, in the engine and in transformers."""

import torch
from checkpoints import config_of, random_checkpoint

from batchmill.worker.bench.measure import Bench
from batchmill.worker.bench.workloads import Workload, standard_workloads, time_workload, warm_up
from batchmill.worker.engine.request import SamplingParams

SMALL_SCALE = 1 / 8  # transformers may have time for no more
# The lengths at which other engines publish their speed in 8 bits.
PUBLISHED = [Workload("short", 2048, 0, 128, 128), Workload("long", 512, 0, 1000, 1000)]
SAMPLINGS = {
    "greedy": SamplingParams(temperature=0),
    "top-p": SamplingParams(top_p=0.9),
    "penalties": SamplingParams(repetition_penalty=1.1, frequency_penalty=0.2),
}


def workloads(part):
    requests, scale = (4, 1 / 16) if part.toy else (256, part.scale)
    standard = standard_workloads(requests)[::-1]  # the quicker first
    return [workload.scaled(scale * step) for step in (SMALL_SCALE, 1) for workload in standard]


def load(part, weights, kv_dtype=None):
    folder, quantize = random_checkpoint(part, "llama", weights)
    bench = Bench(folder, part.machine(), quantize, kv_dtype=kv_dtype)
    part.note(weights=weights, kv_dtype=kv_dtype, **bench.facts)
    bench.time(warm_up(workloads(part)[0]))
    return bench


def standard(part, weights):
    bench = load(part, weights)
    for workload in workloads(part):
        part.add(runs=bench.time(workload))


def eight_bits(part, weights):
    """With the int8 cache too. If time runs out, the standard workloads stay small."""
    bench, listed = load(part, weights, kv_dtype="int8"), workloads(part)
    published = [
        workload._replace(requests=4).scaled(1 / 16) if part.toy else workload.scaled(part.scale)
        for workload in PUBLISHED
    ]
    small = len(listed) // 2
    for workload in [*listed[:small], *published, *listed[small:]]:
        part.add(runs=bench.time(workload))


def sampled(part):
    """Short requests keep the batch full, so the sampler and the host have the most to do."""
    bench = load(part, "bf16")
    requests, scale = (4, 1 / 16) if part.toy else (1024, part.scale)
    for name, sampling in SAMPLINGS.items():
        part.add(runs=bench.time(Workload(name, requests, 0, 128, 128).scaled(scale), sampling))


def rival(part):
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
        time_workload(warm_up(workloads(part)[0]), generate, config.vocab_size)
        for workload in workloads(part):
            part.add(runs=time_workload(workload, generate, config.vocab_size).describe())
