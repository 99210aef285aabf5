"""Time Batchmill and its rivals on the same workloads, loading excluded. Run nothing else."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import mean

import machine
import ours
import rivals
from cache import HYBRID_MODEL, model_folder
from limit import count_work, limit_seconds
from oracle import Sample
from processes import say
from report import Report, add_choices, argument_parser
from workloads import WORKLOADS


def parse_arguments():
    parser = argument_parser(__doc__, "speed")
    trained = [name for name, workload in WORKLOADS.items() if workload.model != HYBRID_MODEL]
    add_choices(parser, "--workloads", WORKLOADS, trained)
    add_choices(parser, "--precisions", ("int8", "int8-weights", "default"), ["int8"])
    parser.add_argument(
        "--rivals",
        nargs="*",
        choices=list(rivals.RIVALS),
        help="default: vLLM at its best here; with no name, none",
    )
    parser.add_argument(
        "--baseline", type=Path, help="another install's `batchmill` command, to time in turn"
    )
    parser.add_argument("--runs", type=int, default=2, help="of Batchmill; default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="the share of the questions to ask")
    parser.add_argument(
        "--prepare",
        action="store_true",
        help="install, convert, compute the oracle's values and list the workloads' sizes",
    )
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.baseline and not arguments.baseline.is_file():
        parser.error(f"--baseline: there is no file {arguments.baseline}")
    return arguments


class Accuracy:
    """One model on each engine: its mean difference from float32, which is measured once."""

    def __init__(self, report, model):
        self.sample = Sample(model)
        self.differences = report.content.setdefault("accuracy", {}).setdefault(model, {})

    def lacks(self, engine):
        return engine not in self.differences

    def record(self, engine, logprobs):
        self.differences[engine] = self.sample.difference(logprobs)

    def text(self, engine):
        return "" if self.lacks(engine) else f"{self.differences[engine]:.3f}"


class Comparison:
    """One workload, on every engine."""

    def __init__(self, report, workload, rival_names, accuracy):
        """`accuracy` is None for a model with random weights."""
        self.accuracy = accuracy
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
        for precision in precisions:
            self._score_ours(precision)

    def row(self, precision, peaks):
        jobs = self.jobs["batchmill", precision]
        seconds = mean(job.seconds for job in jobs)
        row = {"workload": self.workload.name, "precision": precision}
        row["Batchmill, s"] = f"{seconds:.1f}"
        if self.accuracy:
            row["its difference"] = self.accuracy.text(precision)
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
            if self.accuracy:
                row["the rival's difference"] = self.accuracy.text(fastest)
            row["speed-up"] = f"{theirs / seconds:.2f}x"
        config = json.loads((model_folder(self.workload.model) / "config.json").read_text())
        int8_parts = (flag in ours.PRECISIONS[precision] for flag in ("--quantize", "--kv-dtype"))
        limit = sum(limit_seconds(self.work, config, peaks, *int8_parts).values())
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

    def _score_ours(self, precision):
        """This is a run of its own, because all of a timed command counts."""
        if self.accuracy and self.accuracy.lacks(precision):
            model, ids = self.workload.model, self.accuracy.sample.ids
            with self.report.attempt(f"the accuracy of {model} with {precision}"):
                self.accuracy.record(precision, ours.prompt_logprobs(model, ids, precision)[0])

    def _time_rival(self, rival):
        name = f"{self.workload.name}/{rival}"
        with self.report.attempt(name):
            say(f"running {name}")
            accuracy = self.accuracy if rivals.RIVALS[rival].scores_prompts else None
            ids = accuracy.sample.ids if accuracy and accuracy.lacks(rival) else None
            figures = rivals.measure(self.launches[rival], self.requests, ids)
            if ids:
                accuracy.record(rival, figures.pop("logprobs"))
            if figures.get("share_of_cache", 0) > 1:
                self.report.warn(f"the KV cache of {name} does not hold all the requests at once")
            ours.check_output_tokens(rival, figures["output_tokens"], self.lines)
            self.report.record(name, figures)
            self.rival_seconds[rival] = figures["seconds"]
            outcome = f"{figures['seconds']:.1f} s, with {figures['version']}"
            difference = f"; difference {accuracy.text(rival)}" if accuracy else ""
            self.report.note(f"{name}: {outcome}{difference}")


def main():
    arguments = parse_arguments()
    commands = {"batchmill": ours.BATCHMILL}
    if arguments.baseline:
        commands["baseline"] = arguments.baseline.absolute()
    with Report(arguments.report, arguments.scale) as report:
        workloads = [WORKLOADS[name].scaled(arguments.scale) for name in arguments.workloads]
        models = dict.fromkeys(workload.model for workload in workloads)
        accuracies = {model: Accuracy(report, model) for model in models if model != HYBRID_MODEL}
        comparisons = [
            Comparison(report, workload, arguments.rivals, accuracies.get(workload.model))
            for workload in workloads
        ]
        if arguments.prepare:
            for comparison in comparisons:
                report.add_row(comparison.sizes())
            return
        peaks = machine.measure_peaks()
        report.content["peaks"] = peaks._asdict()
        rates = (f"{name} {rate / 1e9:,.0f} G/s" for name, rate in peaks._asdict().items())
        report.note(f"peak rates: {', '.join(rates)}")
        if accuracies:
            report.note("a difference is the mean, in prompt log-probabilities, from float32")
        for comparison in comparisons:
            comparison.measure(commands, arguments.precisions, arguments.runs)
            for precision in arguments.precisions:
                if comparison.jobs["batchmill", precision]:
                    report.add_row(comparison.row(precision, peaks))


if __name__ == "__main__":
    main()
