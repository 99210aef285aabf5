"""How near `batchmill estimate` comes to the time that `batchmill run` then takes."""

import json
import tempfile
from pathlib import Path

import ours
from cache import model_folder
from processes import execute
from report import Report, add_choices, argument_parser
from workloads import WORKLOADS, write_lines

USUAL = [name for name in WORKLOADS if not name.startswith("hybrid")]
_FREE_LIMIT = 512


def with_free_lengths(lines):
    """The model ends each answer itself, so the estimate has to find out how long they are."""
    for line in lines:
        if line["body"]["max_tokens"] > 1:
            line["body"] |= {"ignore_eos": False, "max_tokens": _FREE_LIMIT}
    return lines


def measure(report, name, lines, options):
    with tempfile.TemporaryDirectory() as folder:
        write_lines(requests := Path(folder) / "requests.jsonl", lines)
        guess = execute(ours.BATCHMILL, "estimate", requests, "--json", *options)
        run = execute(ours.BATCHMILL, "run", requests, "--out", Path(folder) / "out", *options)
    estimate = json.loads(guess.stdout)
    seconds, low, high = (estimate[key] for key in ("seconds", "seconds_low", "seconds_high"))
    figures = {"estimate": estimate, "estimate_seconds": guess.seconds, "seconds": run.seconds}
    report.record(name, figures | {"foreign_cores": max(guess.foreign_cores, run.foreign_cores)})
    report.add_row(
        {
            "workload": name,
            "requests": f"{len(lines):,}",
            "estimate, s": f"{seconds:.1f} ({low:.1f} to {high:.1f})",
            "run, s": f"{run.seconds:.1f}",
            "error": f"{seconds / run.seconds - 1:+.0%}",
            "the estimate took, s": f"{guess.seconds:.1f}",
        }
    )


def main():
    parser = argument_parser(__doc__, "estimates")
    add_choices(parser, "--workloads", WORKLOADS, USUAL)
    parser.add_argument("--precision", choices=ours.PRECISIONS, default="int8")
    parser.add_argument("--scale", type=float, default=10, help="default: %(default)s")
    parser.add_argument("--free-lengths", action="store_true", help=with_free_lengths.__doc__)
    arguments = parser.parse_args()
    with Report(arguments.report) as report:
        for name in arguments.workloads:
            with report.attempt(name):
                workload = WORKLOADS[name].scaled(arguments.scale)
                model_folder(workload.model)  # so that neither command waits for a download
                lines = workload.lines()
                if arguments.free_lengths:
                    lines = with_free_lengths(lines)
                measure(report, name, lines, ours.PRECISIONS[arguments.precision])


if __name__ == "__main__":
    main()
