"""A pandas index of evenly spaced integers, which a Parquet file holds only in its metadata.

It has to become a column, or it would be lost once rows are left out, repeated or joined.
"""

import json
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa


class RangeIndex(NamedTuple):
    column: str
    values: range
    metadata: dict[bytes, bytes]  # the file's, but with that column as the index

    def added_to(self, batch: pa.RecordBatch, first_row: int) -> pa.RecordBatch:
        cells = pa.array(self.values[first_row : first_row + batch.num_rows], pa.int64())
        return batch.append_column(self.column, cells).replace_schema_metadata(self.metadata)


def range_index(schema: pa.Schema, rows: int) -> RangeIndex | None:
    """None also if the index has no name and only counts the rows, or no longer fits them."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        pandas = schema.pandas_metadata
        (index,) = pandas["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        if len(values) == rows and (name is not None or values != range(rows)):
            column = "__index_level_0__" if name is None or name in schema.names else str(name)
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            pandas["columns"].append({"name": name, "field_name": column, **types})
            text = json.dumps(pandas | {"index_columns": [column]}).encode()
            return RangeIndex(column, values, schema.metadata | {b"pandas": text})
    return None
