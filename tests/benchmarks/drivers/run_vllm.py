"""Time vLLM's offline engine on a CPU."""

import os

from timing import CORES, argument_parser, time_generation

# vLLM reads these as it is imported.
VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "4",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a front-end process would compete for the cores
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def blocks_needed(requests, block_size, shares_prefixes):
    """For all the requests at once, each at its full length."""
    shared, own = set(), 0
    for request in requests:
        prompt = request["prompt"]
        ends = range(block_size, len(prompt), block_size) if shares_prefixes else ()
        shared.update(tuple(prompt[:end]) for end in ends)
        own += -(-(len(prompt) + request["max_tokens"]) // block_size) - len(ends)
    return len(shared) + own


def prompt_logprobs(engine, ids):
    import vllm

    settings = vllm.SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    (answer,) = engine.generate([vllm.TokensPrompt(prompt_token_ids=ids)], settings, use_tqdm=False)
    places = zip(ids[1:], answer.prompt_logprobs[1:], strict=True)
    return [candidates[token].logprob for token, candidates in places]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--prompt-logprobs", type=int)
    parser.add_argument("--sample", type=int, nargs="+", help="token ids to score afterwards")
    arguments = parser.parse_args()
    os.environ.update(VARIABLES)
    import vllm

    engine = vllm.LLM(
        arguments.model,
        dtype=arguments.dtype,
        enable_prefix_caching=True,
        enforce_eager=True,  # on a CPU, compiling makes it no faster
        max_model_len=4096,
        max_num_seqs=256,
    )
    greedy = {"temperature": 0, "ignore_eos": True, "prompt_logprobs": arguments.prompt_logprobs}

    def generate(requests):
        prompts = [vllm.TokensPrompt(prompt_token_ids=request["prompt"]) for request in requests]
        settings = [vllm.SamplingParams(max_tokens=r["max_tokens"], **greedy) for r in requests]
        answers = engine.generate(prompts, settings, use_tqdm=False)
        return sum(len(answer.outputs[0].token_ids) for answer in answers)

    def afterwards():
        cache = engine.llm_engine.vllm_config.cache_config
        needed = blocks_needed(arguments.requests, cache.block_size, not arguments.prompt_logprobs)
        figures = {"share_of_cache": round(needed / cache.num_gpu_blocks, 2)}
        if arguments.sample:
            figures["logprobs"] = prompt_logprobs(engine, arguments.sample)
        return figures

    time_generation(generate, arguments.requests, afterwards)


if __name__ == "__main__":
    main()
