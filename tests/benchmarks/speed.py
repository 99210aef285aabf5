"""Time Batchmill and its rivals on the same workloads, loading excluded. Run nothing else."""

import json
from dataclasses import asdict

import machine
import ours
import rivals
from limit import count_work, limit_seconds
from processes import say
from report import Report, add_choices, argument_parser, verdict
from workloads import WORKLOADS, model_folder

# vLLM's time over ours, set on a machine with AVX-512.
TARGETS = {
    "int8": {"chat": 2.5, "fewshot": 2.5, "score": 25, "moe": 4},
    "default": {"chat": 1.5, "fewshot": 1.8, "score": 20, "moe": 3},
}


def parse_arguments():
    parser = argument_parser(__doc__, "speed")
    add_choices(parser, "--workloads", WORKLOADS)
    add_choices(parser, "--precisions", TARGETS)
    parser.add_argument(
        "--rivals",
        nargs="*",
        choices=list(rivals.RIVALS),
        help="default: vLLM at its best here, and OpenVINO on chat; with no name, none",
    )
    parser.add_argument("--scale", type=float, default=1, help="the share of the questions to ask")
    parser.add_argument("--prepare", action="store_true", help="install and convert; time nothing")
    return parser.parse_args()


def prepare_rivals(report, workload, names):
    launches = {}
    for name in rivals.contenders(workload) if names is None else names:
        if workload.name in rivals.RIVALS[name].workloads:
            with report.attempt(f"preparing {name} for {workload.name}"):
                launches[name] = rivals.RIVALS[name].prepare(workload)
    return launches


def time_rivals(report, workload, launches):
    seconds = {}
    for rival, launch in launches.items():
        name = f"{workload.name}/{rival}"
        with report.attempt(name):
            say(f"running {name}")
            figures = rivals.measure(launch)
            ours.check_output_tokens(rival, figures["output_tokens"], workload.lines())
            report.record(name, figures)
            report.warn_if_disturbed(name, figures["foreign_cores"])
            seconds[rival] = figures["seconds"]
    return seconds


def time_ours(report, name, workload, precision, peaks):
    """Its seconds, and the limit's."""
    requests = json.loads(workload.token_ids().read_text())
    config = json.loads((model_folder(workload.model) / "config.json").read_text())
    work = count_work(requests, scores_prompts=workload.kind == "score")
    limit = limit_seconds(work, config, peaks, quantized=precision == "int8")

    say(f"running {name}")
    job = ours.run(workload.lines(), *ours.PRECISIONS[precision])
    report.record(name, {**job.figures(), "work": asdict(work), "limit_seconds": limit})
    report.warn_if_disturbed(name, job.foreign_cores)
    theirs = sum(len(request["ids"]) for request in requests)
    if job.tokens("prompt") != theirs:
        report.warn(f"{name} read {job.tokens('prompt'):,} prompt tokens, the rivals {theirs:,}")
    return job.seconds, sum(limit.values())


def time_precisions(report, workload, precisions, peaks, when):
    timings = {}
    for precision in precisions:
        name = f"{workload.name}/batchmill-{precision}-{when}"
        with report.attempt(name):
            timings[precision] = time_ours(report, name, workload, precision, peaks)
    return timings


def compare(seconds, rival_seconds, target):
    """The columns for the best vLLM, which the target is set against, and for the best of all."""
    ranked = sorted(rival_seconds, key=rival_seconds.get)
    vllms = [name for name in ranked if name.startswith("vllm")]
    columns = {}
    for title, names in (("vLLM", vllms), ("fastest rival", ranked)):
        if names:
            theirs = rival_seconds[names[0]]
            columns[f"{title}, s"] = f"{theirs:.1f} ({names[0]})"
            columns[f"ratio to {title}"] = f"{theirs / seconds:.2f}x"
            if names is vllms:
                columns["target"] = f"{target}x {verdict(theirs / seconds >= target)}"
    return columns


def main():
    arguments = parse_arguments()
    workloads = [WORKLOADS[name].scaled(arguments.scale) for name in arguments.workloads]
    with Report(arguments.report, arguments.scale) as report:
        launches = [prepare_rivals(report, workload, arguments.rivals) for workload in workloads]
        if arguments.prepare:
            return
        peaks = machine.measure_peaks()
        report.content["peaks"] = peaks._asdict()
        say(", ".join(f"{name} {rate / 1e9:.0f} G/s" for name, rate in peaks._asdict().items()))
        for workload, its_launches in zip(workloads, launches, strict=True):
            # A machine's speed drifts, so ours is the mean of a run on each side of the rivals'.
            before = time_precisions(report, workload, arguments.precisions, peaks, "before")
            rival_seconds = time_rivals(report, workload, its_launches)
            after = time_precisions(report, workload, before, peaks, "after")
            for precision, (later_seconds, limit) in after.items():
                seconds = (before[precision][0] + later_seconds) / 2
                report.add_row(
                    {
                        "workload": workload.name,
                        "precision": precision,
                        "Batchmill, s": f"{seconds:.1f}",
                        **compare(seconds, rival_seconds, TARGETS[precision][workload.name]),
                        "limit, s": f"{limit:.1f}",
                        "share of limit": f"{limit / seconds:.0%}",
                    }
                )


if __name__ == "__main__":
    main()
