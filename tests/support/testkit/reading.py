"""Reading an input that a test holds in memory."""

import io
import json

from batchmill.jobs.inputs import GoodLine, InputFile, read_lines
from batchmill.jobs.options import JobOptions


class Trickle(io.BytesIO):
    """A stream that gives a few bytes at a time, as a pipe may."""

    def __init__(self, data, step):
        super().__init__(data)
        self._step = step

    def read(self, size=-1):
        return super().read(min(size, self._step))


def read(data, name="input", step=1 << 30, **options):
    data = data.encode() if isinstance(data, str) else data
    file = InputFile(name, lambda: Trickle(data, step))
    return list(read_lines([file], JobOptions(**{"model": "m", **options})))


def check(item, **options):
    """What becomes of one line."""
    (line,) = read(json.dumps(item), **options)
    return line


def gist(lines):
    """Each line as its id, with its body or its error's code."""
    return [
        (line.custom_id, json.loads(line.body) if isinstance(line, GoodLine) else line.code)
        for line in lines
    ]
