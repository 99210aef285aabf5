"""Finds out, as a worker starts, whether the devices that it was given are there.

Only torch knows, and only an engine's process imports torch, so a process of its own asks.
"""

import json
import subprocess
import sys
from dataclasses import asdict

from batchmill.worker.engine.settings import Machine

_UNUSABLE = 3  # after any other failure, the engine's own attempt is left to judge


def device_problem(machine: Machine) -> str | None:
    """Why no model could run. Free if the options can be met on any machine."""
    if machine.device == "cpu" or (machine.device == "auto" and machine.tensor_parallel == 1):
        return None
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(machine))]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return ended.stdout.strip().rpartition("\n")[2] if ended.returncode == _UNUSABLE else None


def main() -> None:
    from batchmill.kernels.interface import UnusableDevice
    from batchmill.worker.engine.share import group_for

    try:
        group_for(Machine(**json.loads(sys.argv[1])), 0)
    except UnusableDevice as error:
        print(error)
        sys.exit(_UNUSABLE)


if __name__ == "__main__":
    main()
