"""What the benchmark commands share: their start, their JSON report and their Markdown table."""

import argparse
import json
import signal
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import machine
from processes import BenchmarkError, say
from workloads import ROOT, require_shared

_NOISY_CORES = 0.15


def argument_parser(description, name):
    require_shared()
    parser = argparse.ArgumentParser(description=description)
    default = ROOT / "out" / "benchmarks" / f"{name}.json"
    parser.add_argument("--report", type=Path, default=default, help="default: %(default)s")
    return parser


def add_choices(parser, flag, choices):
    parser.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))


class Report:
    """Saved after each measurement, so that an interrupted run keeps what it has measured."""

    def __init__(self, path, scale=1):
        machine.confine()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are ended
        self.path = path
        self.content = {
            "format": 1,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "hardware": machine.hardware(),
            "measurements": {},
            "rows": [],
            "warnings": [],
            "failures": [],
        }
        if scale != 1:
            self.warn(f"the workloads are scaled by {scale}, and the targets are for whole ones")

    def record(self, name, figures):
        self.content["measurements"][name] = figures
        say(f"{name}: {figures['seconds']:.1f} s")
        self._save()

    def warn(self, message):
        self.content["warnings"].append(message)
        say(f"warning: {message}")

    def warn_if_disturbed(self, name, foreign_cores):
        if foreign_cores > _NOISY_CORES:
            self.warn(f"other processes used {foreign_cores} cores during {name}")

    def add_row(self, row):
        self.content["rows"].append(row)
        say("  " + ", ".join(f"{column}: {cell}" for column, cell in row.items()))
        self._save()

    @contextmanager
    def attempt(self, name):
        """One failed measurement does not cost the others."""
        try:
            yield
        except BenchmarkError as error:
            self.content["failures"].append(f"{name}: {error}")
            say(f"failed: {name}: {error}")
            self._save()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        """Print the table. Only a failure sets the exit status: a missed target is a result."""
        if isinstance(error, BenchmarkError | KeyboardInterrupt):
            self.content["failures"].append(str(error) or "interrupted")
        self._save()
        hardware = self.content["hardware"]
        flags = ", ".join(hardware["vector_flags"])
        print(f"\n{hardware['cores']} cores of {hardware['cpu']}; {flags}\n")
        print(_markdown(self.content["rows"]))
        for note in (*self.content["warnings"], *self.content["failures"]):
            print(f"- {note}")
        print(f"Report: {self.path}")
        if self.content["failures"] and isinstance(
            error, BenchmarkError | KeyboardInterrupt | None
        ):
            sys.exit(1)

    def _save(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.content, indent=2) + "\n")


def verdict(met):
    return "met" if met else "MISSED"


def _markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = [columns, ["---"] * len(columns)]
    table += [[row.get(column, "") for column in columns] for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in table) if rows else ""
