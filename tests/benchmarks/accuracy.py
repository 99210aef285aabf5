"""How far `batchmill run` strays from transformers in float32, in prompt log-probabilities."""

import math
from pathlib import Path

import ours
import torch
from cache import model_folder
from processes import BenchmarkError
from report import Report, add_choices, argument_parser
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import DENSE_MODEL, MIXTURE_MODEL

MODELS = {"smollm2": DENSE_MODEL, "granite": MIXTURE_MODEL}
_GROUP = 32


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
            scale = ((high - low) / 15).clamp(min=1e-30)
            zero = (-low / scale).round()
            groups.copy_((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale)


def our_logprobs(model, ids, precision):
    line = {"model": model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1}
    job = ours.run([{**line, "temperature": 0, "ignore_eos": True}], *ours.PRECISIONS[precision])
    logprobs = job.bodies[0]["choices"][0]["logprobs"]["token_logprobs"]
    if len(logprobs) != len(ids) + 1:
        raise BenchmarkError(f"{len(logprobs)} log-probabilities for {len(ids)} + 1 tokens")
    return torch.tensor(logprobs[1:-1], dtype=torch.float64), job


def row(model, precision, logprobs, exact):
    difference = (logprobs - exact).abs().mean().item()
    return {
        "model": model.split("/")[-1],
        "precision": precision,
        "mean difference": f"{difference:.3g}",
        "perplexity": f"{math.expm1((exact - logprobs).mean()):+.1%}",
    }


@torch.no_grad()
def measure(report, model, precisions, text, token_count):
    folder = model_folder(model)
    ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids
    ids = ids[:token_count]
    if len(ids) < 2:
        raise BenchmarkError("the text must have at least two tokens")
    report.note(f"{model}: {len(ids):,} tokens")
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact = oracle_logprobs(network, ids)
    if "int4" in precisions:
        round_to_int4(network)
        rounded = oracle_logprobs(network, ids)
        report.add_row(row(model, "int4 by plain rounding, in torch", rounded, exact))
    del network
    for precision in precisions:
        with report.attempt(f"{model}/{precision}"):
            logprobs, job = our_logprobs(model, ids, precision)
            report.record(f"{model}/{precision}", job.figures(), expects_idle=False)
            report.add_row(row(model, precision, logprobs, exact))


def main():
    parser = argument_parser(__doc__, "accuracy")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=["smollm2"])
    add_choices(parser, "--precisions", ours.PRECISIONS)
    parser.add_argument("--tokens", type=int, default=1400, help="at most; default: %(default)s")
    default_text = Path(__file__).with_name("accuracy.txt")
    parser.add_argument("--text", type=Path, default=default_text, help="default: %(default)s")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")
    with Report(arguments.report) as report:
        for name in arguments.models:
            measure(report, MODELS[name], arguments.precisions, text, arguments.tokens)


if __name__ == "__main__":
    main()
