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

from testkit.needs import ROOT

_NOISY_CORES = 0.15


def argument_parser(description, name):
    parser = argparse.ArgumentParser(description=description)
    default = ROOT / "out" / "benchmarks" / f"{name}.json"
    parser.add_argument("--report", type=Path, default=default, help="default: %(default)s")
    return parser


def add_choices(parser, flag, choices, default=None):
    help = f"default: {' '.join(default or ['all'])}"
    parser.add_argument(
        flag, nargs="+", choices=list(choices), default=default or list(choices), help=help
    )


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
            "notes": [],
            "warnings": [],
            "failures": [],
        }
        if scale != 1:
            self.warn(f"the workloads are scaled by {scale}")

    def record(self, name, figures, expects_idle=True):
        self.content["measurements"][name] = figures
        say(f"{name}: {figures['seconds']:.1f} s")
        if expects_idle and figures["foreign_cores"] > _NOISY_CORES:
            self.warn(f"other processes used {figures['foreign_cores']} cores during {name}")
        self._save()

    def note(self, message):
        self.content["notes"].append(message)

    def warn(self, message):
        self.content["warnings"].append(message)
        say(f"warning: {message}")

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
        """Print the table. The exit status is 1 if a measurement failed."""
        if isinstance(error, BenchmarkError | KeyboardInterrupt):
            self.content["failures"].append(str(error) or "interrupted")
        self._save()
        hardware = self.content["hardware"]
        flags = ", ".join(hardware["vector_flags"])
        print(f"\n{hardware['cores']} cores of {hardware['cpu']}; {flags}\n")
        print(_markdown(self.content["rows"]))
        for kind_of_note in ("notes", "warnings", "failures"):
            for note in self.content[kind_of_note]:
                print(f"- {note}")
        print(f"Report: {self.path}")
        if self.content["failures"] and isinstance(
            error, BenchmarkError | KeyboardInterrupt | None
        ):
            sys.exit(1)

    def _save(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.content, indent=2) + "\n")


def _markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = [columns, ["---"] * len(columns)]
    table += [[row.get(column, "") for column in columns] for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in table) if rows else ""
