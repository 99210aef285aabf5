"""The time that a workload would take at the machine's peak rates, each distinct token once.

It is the sum of three parts. Matrix products run at the int8 or the best 16-bit peak, or wait for
one read of the weights a step if that takes longer. Attention runs at the 16-bit peak. Each
generated token reads the 16-bit keys and values that it shares with no other request, and reads and
writes any recurrent state.
"""

from dataclasses import dataclass
from itertools import pairwise


@dataclass
class Work:
    prompt_tokens: int = 0  # distinct ones
    decoded_tokens: int = 0
    head_rows: int = 0
    attended_pairs: int = 0  # of a query and a key
    private_keys_read: int = 0
    steps: int = 0


def _common_length(first, second):
    length = min(len(first), len(second))
    return next((i for i in range(length) if first[i] != second[i]), length)


def count_work(requests, scores_prompts):
    """`requests` hold the `prompt` as token ids, and `max_tokens`."""
    requests = sorted(requests, key=lambda request: request["prompt"])
    overlaps = [_common_length(a["prompt"], b["prompt"]) for a, b in pairwise(requests)]
    work = Work()
    for request, (with_previous, with_next) in zip(
        requests, pairwise([0, *overlaps, 0]), strict=True
    ):
        prompt = len(request["prompt"])
        end = prompt + request["max_tokens"] - 1  # the last token is never fed back
        shared = max(with_previous, with_next)
        work.prompt_tokens += prompt - with_previous
        work.decoded_tokens += end - prompt
        work.head_rows += end - with_previous if scores_prompts else request["max_tokens"]
        work.attended_pairs += sum(range(with_previous + 1, end + 1))
        work.private_keys_read += sum(range(prompt - shared, end - shared))
        work.steps = max(work.steps, request["max_tokens"])
    return work


def limit_seconds(work, config, peaks, quantized):
    """The three parts, for a model with this config.json."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    query_width = config["num_attention_heads"] * head_size
    key_width = config["num_key_value_heads"] * head_size

    projections = 2 * hidden * (query_width + key_width)
    router = hidden * config.get("num_local_experts", 0)
    experts = config.get("num_experts_per_tok", 1) * 3 * hidden * config["intermediate_size"]
    body_weights = layers * (projections + router + experts)  # those that one token meets
    head_weights = hidden * config["vocab_size"]

    state_floats = 0
    if linear := config.get("layer_types", []).count("linear_attention"):  # Qwen3.5
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        layers -= linear
        body_weights += linear * (hidden * (2 * keys + 3 * values) - projections)
        body_weights += layers * hidden * query_width  # attention's gate
        state_floats = linear * values * config["linear_key_head_dim"]

    tokens = work.prompt_tokens + work.decoded_tokens
    matmul_ops = 2 * (tokens * body_weights + work.head_rows * head_weights)
    half_ops = max(peaks.int16_ops, peaks.float_ops)
    matmul_rate, weight_bytes = (peaks.int8_ops, 1) if quantized else (half_ops, 2)
    weight_traffic = work.steps * (body_weights + head_weights) * weight_bytes
    attention_ops = 4 * layers * query_width * work.attended_pairs
    key_value_traffic = 2 * 2 * layers * key_width * work.private_keys_read
    key_value_traffic += 2 * 4 * state_floats * work.decoded_tokens
    return {
        "matmul": max(matmul_ops / matmul_rate, weight_traffic / peaks.memory_bytes),
        "attention": attention_ops / half_ops,
        "memory": key_value_traffic / peaks.memory_bytes,
    }
