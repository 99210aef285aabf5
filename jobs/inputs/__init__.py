"""Reads input files, in constant memory, into checked and numbered lines."""

from batchmill.jobs.inputs.items import InputError
from batchmill.jobs.inputs.lines import BadLine, GoodLine
from batchmill.jobs.inputs.reader import InputFile, is_input_name, read_lines

__all__ = ["BadLine", "GoodLine", "InputError", "InputFile", "is_input_name", "read_lines"]
