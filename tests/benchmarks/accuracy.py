"""How far `batchmill run` strays from transformers in float32, in prompt log-probabilities."""

import json
import math

import ours
import torch
from processes import BenchmarkError
from report import Report, add_choices, argument_parser, verdict
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import DENSE_MODEL, MIXTURE_MODEL, SHARED, model_folder

MODELS = {"smollm2": DENSE_MODEL, "granite": MIXTURE_MODEL}
BOUNDS = {"float32": 0.001, "default": 0.05, "int8": 0.08}  # int4 must beat plain rounding
_GROUP = 32


def gsm8k_tokens(folder, count):
    lines = (SHARED / "workloads" / "gsm8k-test.jsonl").read_text(encoding="utf-8").splitlines()
    problems = map(json.loads, lines[: count // 40 + 1])  # none is shorter than 40 tokens
    text = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in problems)
    return AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids[:count]


def oracle_logprobs(network, ids):
    tokens = torch.tensor(ids)
    logits = network(tokens[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].double()


def round_to_int4(network):
    """Sixteen even levels across each group's range, with no search. The head, the routers and
    the activations stay exact, which only makes this harder to beat."""
    for name, weight in network.named_parameters():
        if weight.dim() > 1 and ".layers." in name and "router" not in name:
            groups = weight.view(-1, _GROUP)
            low, high = groups.amin(1, True).clamp(max=0), groups.amax(1, True).clamp(min=0)
            step = ((high - low) / 15).clamp(min=1e-30)
            zero = (-low / step).round()
            groups.copy_((((groups / step).round() + zero).clamp(0, 15) - zero) * step)


def our_logprobs(model, ids, precision):
    line = {"model": model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1}
    job = ours.run([{**line, "temperature": 0, "ignore_eos": True}], *ours.PRECISIONS[precision])
    logprobs = job.bodies[0]["choices"][0]["logprobs"]["token_logprobs"]
    if len(logprobs) != len(ids) + 1:
        raise BenchmarkError(f"{len(logprobs)} log-probabilities for {len(ids)} + 1 tokens")
    return torch.tensor(logprobs[1:-1], dtype=torch.float64), job


def row(model, precision, logprobs, exact, bound=None):
    difference = (logprobs - exact).abs().mean().item()
    return {
        "model": model,
        "precision": precision,
        "mean difference": f"{difference:.3g}",
        "perplexity": f"{math.expm1((exact - logprobs).mean()):+.1%}",
        "bound": f"{bound:.3g} {verdict(difference < bound)}" if bound else "",
    }


@torch.no_grad()
def measure(report, model, precisions, token_count):
    folder, bounds = model_folder(model), dict(BOUNDS)
    ids = gsm8k_tokens(folder, token_count)
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact = oracle_logprobs(network, ids)
    if "int4" in precisions:
        round_to_int4(network)
        rounded = oracle_logprobs(network, ids)
        bounds["int4"] = (rounded - exact).abs().mean().item()
        report.add_row(row(model, "int4 by plain rounding, in torch", rounded, exact))
    del network
    for precision in precisions:
        with report.attempt(f"{model}/{precision}"):
            logprobs, job = our_logprobs(model, ids, precision)
            report.record(f"{model}/{precision}", job.figures())
            report.add_row(row(model, precision, logprobs, exact, bounds[precision]))


def main():
    parser = argument_parser(__doc__, "accuracy")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=["smollm2"])
    add_choices(parser, "--precisions", ours.PRECISIONS)
    parser.add_argument("--tokens", type=int, default=1400)
    arguments = parser.parse_args()
    with Report(arguments.report) as report:
        for name in arguments.models:
            measure(report, MODELS[name], arguments.precisions, arguments.tokens)


if __name__ == "__main__":
    main()
