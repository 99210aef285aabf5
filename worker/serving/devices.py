"""Finds out, before any model is fetched, whether this machine can meet the machine options.

The check needs torch, which the runner's process must not import, so it runs in a subprocess.
"""

import json
import subprocess
import sys
from dataclasses import asdict
from functools import cache

from batchmill.worker.engine.settings import FallbackRefused, MachineOptions
from batchmill.worker.errors import UnusableMachine

# Exit statuses. After any other failure, the engine's own attempt is left to judge.
_UNUSABLE = 3
_REFUSED = 4
_ERRORS = {_UNUSABLE: UnusableMachine, _REFUSED: FallbackRefused}


@cache  # only a success is cached, so a machine that has been mended is noticed
def check_machine(machine: MachineOptions) -> None:
    """Raises if no model could run. Options that any machine can meet need no subprocess."""
    fits_any = machine.device == "cpu" or (
        machine.device == "auto" and machine.tensor_parallel == 1
    )
    if fits_any and not machine.no_fallback:
        return
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(machine))]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if error := _ERRORS.get(ended.returncode):
        raise error(ended.stdout.strip().rpartition("\n")[2])


def refuse_early(machine: MachineOptions) -> None:
    """With --no-fallback, a machine that would refuse every model downloads none."""
    if machine.no_fallback:
        check_machine(machine)


def main() -> None:
    # These import torch, which takes seconds and which only the subprocess needs.
    from batchmill.kernels.interface import UnusableDevice
    from batchmill.worker.engine.fallbacks import machine_fallbacks, refuse
    from batchmill.worker.engine.rank_startup import group_for

    machine = MachineOptions(**json.loads(sys.argv[1]))
    try:
        for rank in range(machine.tensor_parallel):
            device = group_for(machine, rank).device
            if machine.no_fallback:
                refuse(machine_fallbacks(machine, device))
    except (UnusableDevice, FallbackRefused) as error:
        print(error)
        sys.exit(_REFUSED if isinstance(error, FallbackRefused) else _UNUSABLE)


if __name__ == "__main__":
    main()
