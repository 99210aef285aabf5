"""Time OpenVINO GenAI's continuous batching on an exported model."""

from functools import partial

import numpy as np
from openvino import Tensor
from openvino_genai import ContinuousBatchingPipeline, GenerationConfig, SchedulerConfig
from timing import CORES, argument_parser, time_generation

SCHEDULING = {
    "cache_size": 4,  # GB
    "enable_prefix_caching": True,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 256,
}


def generate(pipeline, requests):
    prompts = [Tensor(np.int64([request["prompt"]])) for request in requests]
    settings = [GenerationConfig(max_new_tokens=r["max_tokens"], ignore_eos=True) for r in requests]
    return sum(len(answer.m_generation_ids[0]) for answer in pipeline.generate(prompts, settings))


def main():
    arguments, scheduling = argument_parser(__doc__).parse_args(), SchedulerConfig()
    for name, value in SCHEDULING.items():
        setattr(scheduling, name, value)
    properties = {"INFERENCE_NUM_THREADS": len(CORES)}
    pipeline = ContinuousBatchingPipeline(arguments.model, scheduling, "CPU", properties)
    time_generation(partial(generate, pipeline), arguments.requests)


if __name__ == "__main__":
    main()
