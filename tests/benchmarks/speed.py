"""Time Batchmill and its rivals on the same workloads, loading excluded. Run nothing else."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import mean

import machine
import ours
import rivals
from cache import model_folder
from limit import count_work, limit_seconds
from processes import say
from report import Report, add_choices, argument_parser
from workloads import WORKLOADS


def parse_arguments():
    parser = argument_parser(__doc__, "speed")
    add_choices(parser, "--workloads", WORKLOADS)
    add_choices(parser, "--precisions", ("int8", "default"))
    parser.add_argument(
        "--rivals",
        nargs="*",
        choices=list(rivals.RIVALS),
        help="default: vLLM at its best here, and OpenVINO on chat; with no name, none",
    )
    parser.add_argument(
        "--baseline", type=Path, help="another install's `batchmill` command, to time in turn"
    )
    parser.add_argument("--runs", type=int, default=2, help="of Batchmill; default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="the share of the questions to ask")
    parser.add_argument(
        "--prepare", action="store_true", help="install, convert and list the workloads' sizes"
    )
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.baseline and not arguments.baseline.is_file():
        parser.error(f"--baseline: there is no file {arguments.baseline}")
    return arguments


class Comparison:
    """One workload, on every engine."""

    def __init__(self, report, workload, rival_names):
        self.report = report
        self.workload = workload
        self.lines = workload.lines()
        self.requests = workload.requests()
        self.work = count_work(self.requests, scores_prompts=workload.task == "score")
        self.prompt_tokens = sum(len(request["prompt"]) for request in self.requests)
        self.jobs = defaultdict(list)  # by install and precision
        self.rival_seconds = {}
        self.launches = {}
        for name in rivals.default_rivals(workload) if rival_names is None else rival_names:
            if rivals.RIVALS[name].can_run(workload):
                with report.attempt(f"preparing {name} for {workload.name}"):
                    self.launches[name] = rivals.RIVALS[name].prepare(workload)

    def sizes(self):
        return {
            "workload": self.workload.name,
            "model": self.workload.model.split("/")[-1],
            "requests": f"{len(self.lines):,}",
            "prompt tokens (distinct)": f"{self.prompt_tokens:,} ({self.work.prompt_tokens:,})",
            "output tokens": f"{sum(request['max_tokens'] for request in self.requests):,}",
        }

    def measure(self, commands, precisions, runs):
        """A machine's speed drifts, so our runs stand on both sides of the rivals', and the
        installs take turns at going first."""
        installs = list(commands)
        for run in range(runs):
            for precision in precisions:
                for install in installs:
                    self._time_ours(install, commands[install], precision, run)
            installs.reverse()
            if run == (runs - 1) // 2:
                for rival in self.launches:
                    self._time_rival(rival)

    def row(self, precision, peaks):
        jobs = self.jobs["batchmill", precision]
        seconds = mean(job.seconds for job in jobs)
        row = {"workload": self.workload.name, "precision": precision}
        row["Batchmill, s"] = f"{seconds:.1f}"
        computed = max(job.computed_prompt_tokens for job in jobs)
        row["computed / distinct"] = f"{computed / self.work.prompt_tokens:.2f}"
        if baseline := self.jobs["baseline", precision]:
            theirs = mean(job.seconds for job in baseline)
            row["baseline, s"] = f"{theirs:.1f}"
            row["speed-up over baseline"] = f"{theirs / seconds:.2f}x"
            row["equal answers"] = f"{jobs[0].equal_answers(baseline[0])} of {len(self.lines)}"
        if self.rival_seconds:
            fastest, theirs = min(self.rival_seconds.items(), key=lambda pair: pair[1])
            row["fastest rival, s"] = f"{theirs:.1f} ({fastest})"
            row["speed-up"] = f"{theirs / seconds:.2f}x"
        config = json.loads((model_folder(self.workload.model) / "config.json").read_text())
        limit = sum(limit_seconds(self.work, config, peaks, precision == "int8").values())
        return row | {"limit, s": f"{limit:.1f}", "share of limit": f"{limit / seconds:.0%}"}

    def _time_ours(self, install, command, precision, run):
        name = f"{self.workload.name}/{install}-{precision}-{run + 1}"
        with self.report.attempt(name):
            say(f"running {name}")
            job = ours.run(self.lines, *ours.PRECISIONS[precision], command=command)
            self.report.record(name, {**job.figures(), "work": asdict(self.work)})
            if (read := job.tokens("prompt")) != self.prompt_tokens:
                self.report.warn(f"{name} read {read:,} prompt tokens, not {self.prompt_tokens:,}")
            self.jobs[install, precision].append(job)

    def _time_rival(self, rival):
        name = f"{self.workload.name}/{rival}"
        with self.report.attempt(name):
            say(f"running {name}")
            figures = rivals.measure(self.launches[rival], self.requests)
            ours.check_output_tokens(rival, figures["output_tokens"], self.lines)
            self.report.record(name, figures)
            self.rival_seconds[rival] = figures["seconds"]
            self.report.note(f"{name}: {figures['seconds']:.1f} s, with {figures['version']}")


def main():
    arguments = parse_arguments()
    commands = {"batchmill": ours.BATCHMILL}
    if arguments.baseline:
        commands["baseline"] = arguments.baseline.absolute()
    with Report(arguments.report, arguments.scale) as report:
        comparisons = [
            Comparison(report, WORKLOADS[name].scaled(arguments.scale), arguments.rivals)
            for name in arguments.workloads
        ]
        if arguments.prepare:
            for comparison in comparisons:
                report.add_row(comparison.sizes())
            return
        peaks = machine.measure_peaks()
        report.content["peaks"] = peaks._asdict()
        rates = (f"{name} {rate / 1e9:,.0f} G/s" for name, rate in peaks._asdict().items())
        report.note(f"peak rates: {', '.join(rates)}")
        for comparison in comparisons:
            comparison.measure(commands, arguments.precisions, arguments.runs)
            for precision in arguments.precisions:
                if comparison.jobs["batchmill", precision]:
                    report.add_row(comparison.row(precision, peaks))


if __name__ == "__main__":
    main()
