"""The death of a process, at a chosen write to the store."""

from contextlib import contextmanager
from itertools import count

import pytest


class Crash(BaseException):
    pass


@contextmanager
def crash_at_write(store, allowed):
    """So many writes succeed. Every later one fails, so nothing gets to tidy up."""
    writes = count()

    def mortal(write):
        def call(*arguments):
            if next(writes) >= allowed:
                raise Crash
            return write(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("put", "swap", "upload", "delete", "delete_folder"):
            patch.setattr(store, name, mortal(getattr(store, name)))
        yield
