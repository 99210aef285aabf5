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


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--prompt-logprobs", type=int)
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

    time_generation(generate, arguments.requests)


if __name__ == "__main__":
    main()
