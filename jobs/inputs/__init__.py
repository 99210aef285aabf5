"""Reads input files, in constant memory, into checked and numbered lines."""

from batchmill.jobs.inputs.items import MAX_LINE_BYTES, MAX_NESTING, InputError
from batchmill.jobs.inputs.lines import BadLine, GoodLine
from batchmill.jobs.inputs.reader import InputFile, is_input_name, read_lines

__all__ = [
    "MAX_LINE_BYTES",
    "MAX_NESTING",
    "BadLine",
    "GoodLine",
    "InputError",
    "InputFile",
    "is_input_name",
    "read_lines",
]
