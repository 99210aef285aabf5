"""The `batchmill` command."""

import gc
import io
import os
import sys
from typing import NoReturn

from batchmill.jobs import launch
from batchmill.jobs.errors import BatchmillError, UsageError


def main() -> NoReturn:
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # or it searches every package
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is None:
        _silence_stderr()
    try:
        with launch.head_start(is_wanted=sys.argv[1:2] == ["run"]):
            status = _obey()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except BrokenPipeError:
        status = 1
    os._exit(status)  # nothing is left to close, and tearing down the interpreter takes a while


def _silence_stderr() -> None:
    """It is closed. Children would inherit, and write to, whatever file next took its number."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.set_inheritable(2, True)
    sys.stderr = os.fdopen(2, "w", errors="backslashreplace")


def _obey() -> int:
    from batchmill.jobs.cli.commands import app

    try:
        app(prog_name="batchmill")
    except BatchmillError as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        return ending.code
    return 0
