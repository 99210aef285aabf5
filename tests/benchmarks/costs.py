"""What start-up, sampling, the services, a busy neighbour and size cost Batchmill on chat."""

import sys
from functools import partial
from statistics import median

import ours
import through_services
from cache import model_folder
from processes import BenchmarkError, background
from report import Report, add_choices, argument_parser
from workloads import WORKLOADS

_INT8 = ours.PRECISIONS["int8"]
_SHARDS = 4
_KV_CACHE_MB = 1024
_FEW_REQUESTS = 100
_SPIN = "import os\nos.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\nwhile True: pass"


class Costs:
    """Each check is a method that adds its rows to the report."""

    def __init__(self, report, scale, rounds):
        self.report = report
        self.rounds = rounds
        self.chat = WORKLOADS["chat"].scaled(scale)
        self.lines = self.chat.lines()
        model_folder(self.chat.model)

    def start(self):
        line = ours.one_line(self.chat.model)
        for precision in ("default", "int8", "int4"):
            options = ours.PRECISIONS[precision]
            first, again = (self._run(f"one line {precision} {n}", line, *options) for n in (1, 2))
            measured = f"{again.wall_seconds:.1f} s (the run before: {first.wall_seconds:.1f} s)"
            self._row(f"a one-line job, {precision}", measured)

    def memory(self):
        peak = self._run("memory", self.lines, *_INT8, watch_memory=True).peak_bytes / 1e9
        self._row("peak memory of all processes, int8", f"{peak:.2f} GB")

    def sampling(self):
        sampled = {"temperature": 0.8, "top_p": 0.95}
        lines = [{**line, "body": {**line["body"], **sampled}} for line in self.lines]
        ratios = self._ratios("sampling", partial(ours.run, lines, *_INT8))
        self._slowdown("temperature 0.8 and top_p 0.95, over greedy", ratios)

    def int4(self):
        ratios = self._ratios("int4", partial(ours.run, self.lines, *ours.PRECISIONS["int4"]))
        self._slowdown("int4, over int8", ratios)

    def services(self):
        options = (*_INT8, "--shard-size", -(-len(self.lines) // _SHARDS))
        pairs = list(
            self._rounds("services", partial(through_services.submit, self.lines, *options))
        )
        ratios = [job.seconds / plain_seconds for job, _, plain_seconds in pairs]
        self._slowdown(f"Redis, Celery and S3 in {_SHARDS} shards, over `run`", ratios)
        if any(job.equal_answers(plain) < len(self.lines) for job, plain, _ in pairs):
            raise BenchmarkError("the answers read by boto3 differ from those of `run`")

    def neighbour(self):
        def beside_a_busy_core():
            with background([sys.executable, "-c", _SPIN]):
                return ours.run(self.lines, *_INT8)

        job, _, alone = next(self._rounds("neighbour", beside_a_busy_core))
        kept = alone / job.seconds
        measured = f"{kept:.0%} ({job.seconds:.1f} s against {alone:.1f} s)"
        self._row("speed kept with one core taken", measured)

    def tenfold(self):
        few = min(len(self.lines), _FEW_REQUESTS)
        lines = self.chat.scaled(10 * few / len(self.lines)).lines()
        options = (*_INT8, "--kv-cache-mb", _KV_CACHE_MB)
        small, large = (
            self._run(f"{count} requests", lines[:count], *options, watch_memory=True)
            for count in (few, 10 * few)
        )
        what = f"{10 * few} requests, over {few}"
        tokens = large.tokens("completion") / small.tokens("completion")
        self._slowdown(f"{what} ({tokens:.1f}x the output)", [large.seconds / small.seconds])
        growth_mb = (large.peak_bytes - small.peak_bytes) / 2**20
        measured = f"{growth_mb:+.0f} MiB ({large.peak_bytes / 1e9:.2f} GB in all)"
        self._row(f"{what}: memory, with a KV cache of {_KV_CACHE_MB:,} MiB", measured)

    def _run(self, name, lines, *options, watch_memory=False):
        job = ours.run(lines, *options, watch_memory=watch_memory)
        self.report.record(name, job.figures())
        return job

    def _rounds(self, name, run):
        """A machine's speed drifts, so each job stands between two of greedy int8. Yields the job,
        the later of those two, and the mean of their seconds."""
        before = self._run(f"before {name}", self.lines, *_INT8)
        for number in range(1, self.rounds + 1):
            job = run()
            self.report.record(f"{name} {number}", job.figures(), expects_idle=False)
            after = self._run(f"after {name} {number}", self.lines, *_INT8)
            yield job, after, (before.seconds + after.seconds) / 2
            before = after

    def _ratios(self, name, run):
        return [job.seconds / plain_seconds for job, _, plain_seconds in self._rounds(name, run)]

    def _slowdown(self, what, ratios):
        measured = f"{median(ratios):.2f}x"
        if len(ratios) > 1:
            measured += f" (from {min(ratios):.2f} to {max(ratios):.2f})"
        self._row(what, measured)

    def _row(self, what, measured):
        self.report.add_row({"check": what, "measured": measured})


CHECKS = ("start", "memory", "sampling", "int4", "services", "neighbour", "tenfold")


def main():
    parser = argument_parser(__doc__, "costs")
    add_choices(parser, "--checks", CHECKS)
    parser.add_argument("--scale", type=float, default=1, help="the share of the questions to ask")
    parser.add_argument("--rounds", type=int, default=5, help="of sampling, int4 and the services")
    arguments = parser.parse_args()
    with Report(arguments.report, arguments.scale) as report:
        costs = Costs(report, arguments.scale, arguments.rounds)
        for check in arguments.checks:
            with report.attempt(check):
                getattr(costs, check)()


if __name__ == "__main__":
    main()
