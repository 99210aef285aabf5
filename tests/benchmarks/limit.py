"""The time that a workload would take at the machine's peak rates, each distinct token once.

It is the sum of three parts. Matrix products run at the int8 or the best 16-bit peak, or wait for
one read of the weights a step if that takes longer. A step reads the experts that its sequences
would choose at random. Attention runs at the peak of the cache's type. Each generated token reads
the keys and values that it shares with no other request, and reads and writes any recurrent state.
"""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Work:
    prompt_tokens: int = 0  # distinct ones
    decoded_tokens: int = 0
    head_rows: int = 0
    attended_pairs: int = 0  # of a query and a key
    private_keys_read: int = 0
    output_lengths: list[int] = field(default_factory=list)

    def batch_sizes(self):
        """The sequences in each step, if all of them start together."""
        steps = range(max(self.output_lengths))
        return [sum(length > step for length in self.output_lengths) for step in steps]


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
        work.output_lengths.append(request["max_tokens"])
    return work


def limit_seconds(work, config, peaks, int8_weights, int8_cache):
    """The three parts, for a model with this config.json."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    query_width = config["num_attention_heads"] * head_size
    key_width = config["num_key_value_heads"] * head_size

    projections = 2 * hidden * (query_width + key_width)
    router = hidden * config.get("num_local_experts", 0)
    experts, chosen = config.get("num_local_experts", 1), config.get("num_experts_per_tok", 1)
    expert_weights = layers * 3 * hidden * config["intermediate_size"]  # one from each layer
    body_weights = layers * (projections + router) + chosen * expert_weights  # for one token
    further_experts = sum(
        experts * (1 - (1 - chosen / experts) ** size) - chosen for size in work.batch_sizes()
    )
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
    matmul_rate, weight_bytes = (peaks.int8_ops, 1) if int8_weights else (half_ops, 2)
    weights_read = max(work.output_lengths) * (body_weights + head_weights)
    weight_traffic = (weights_read + further_experts * expert_weights) * weight_bytes
    # An int8 cache has a float32 scale for each token and head.
    attention_rate, key_bytes = (peaks.int8_ops, 1 + 4 / head_size) if int8_cache else (half_ops, 2)
    attention_ops = 4 * layers * query_width * work.attended_pairs
    key_value_traffic = 2 * key_bytes * layers * key_width * work.private_keys_read
    key_value_traffic += 2 * 4 * state_floats * work.decoded_tokens
    return {
        "matmul": max(matmul_ops / matmul_rate, weight_traffic / peaks.memory_bytes),
        "attention": attention_ops / attention_rate,
        "memory": key_value_traffic / peaks.memory_bytes,
    }
