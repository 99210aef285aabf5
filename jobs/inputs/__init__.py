"""Files as people really have them, read in constant memory into checked, numbered lines."""

from batchmill.jobs.inputs.items import MAX_LINE_BYTES, MAX_NESTING, InputError
from batchmill.jobs.inputs.reader import InputFile, InputOptions, is_input_name, read_lines

__all__ = [
    "MAX_LINE_BYTES",
    "MAX_NESTING",
    "InputError",
    "InputFile",
    "InputOptions",
    "is_input_name",
    "read_lines",
]
