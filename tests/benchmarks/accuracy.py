"""How far `batchmill run` strays from transformers in float32, in prompt log-probabilities."""

from pathlib import Path

import ours
from oracle import DEFAULT_TEXT, DEFAULT_TOKENS, Sample
from report import Report, add_choices, argument_parser
from workloads import DENSE_MODEL, LARGE_MODEL, MIXTURE_MODEL

MODELS = {"smollm2": DENSE_MODEL, "smollm2-1.7b": LARGE_MODEL, "granite": MIXTURE_MODEL}


def measure(report, model, precisions, sample):
    def add_row(precision, logprobs):
        row = {"model": model.split("/")[-1], "precision": precision}
        row["mean difference"] = f"{sample.difference(logprobs):.3g}"
        report.add_row(row | {"perplexity": f"{sample.perplexity_change(logprobs):+.1%}"})

    report.note(f"{model}: {len(sample.ids):,} tokens")
    if "int4" in precisions:
        add_row("int4 by plain rounding, in torch", sample.plain_int4_logprobs())
    for precision in precisions:
        with report.attempt(f"{model}/{precision}"):
            logprobs, job = ours.prompt_logprobs(model, sample.ids, precision)
            report.record(f"{model}/{precision}", job.figures(), expects_idle=False)
            add_row(precision, logprobs)


def main():
    parser = argument_parser(__doc__, "accuracy")
    add_choices(parser, "--models", MODELS)
    add_choices(parser, "--precisions", ours.PRECISIONS)
    parser.add_argument(
        "--tokens", type=int, default=DEFAULT_TOKENS, help="at most; default: %(default)s"
    )
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="default: %(default)s")
    arguments = parser.parse_args()
    with Report(arguments.report) as report:
        for model in map(MODELS.get, arguments.models):
            sample = Sample(model, arguments.text, arguments.tokens)
            measure(report, model, arguments.precisions, sample)


if __name__ == "__main__":
    main()
