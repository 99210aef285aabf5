"""The `batchmill` command."""

import io
import os
import sys
from typing import NoReturn

from batchmill.jobs.cli.commands import app
from batchmill.jobs.errors import BatchmillError, UsageError


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is None:
        _silence_stderr()
    try:
        status = _run_command()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except BrokenPipeError:
        status = 1
    os._exit(status)  # an orderly exit takes 0.2 s once botocore and redis are imported


def _silence_stderr() -> None:
    """Reopen a closed stderr, or children would write to whichever file next took its number."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.set_inheritable(2, True)
    sys.stderr = os.fdopen(2, "w", errors="backslashreplace")


def _run_command() -> int:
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
