"""Parquet files for tests."""

import io
from datetime import date, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq

_UUID = UUID("12345678-1234-5678-1234-567812345678")

# Each column's type, a value of it, and that value as a template writes it.
TYPES = {
    "text": (pa.string(), "é {{ 7*7 }}", "é {{ 7*7 }}"),
    "large_text": (pa.large_string(), "007", "007"),
    "text_view": (pa.string_view(), "longer than twelve bytes", "longer than twelve bytes"),
    "category": (pa.dictionary(pa.int32(), pa.string()), "red", "red"),
    "flag": (pa.bool_(), True, "true"),
    "small": (pa.int8(), -3, "-3"),
    "huge": (pa.uint64(), 2**64 - 1, "18446744073709551615"),
    "single": (pa.float32(), 0.1, "0.1"),
    "double": (pa.float64(), 0.1 + 0.2, "0.30000000000000004"),
    "infinite": (pa.float64(), float("-inf"), "-inf"),
    "price": (pa.decimal128(30, 8), Decimal("0.00000010"), "0.00000010"),
    "day": (pa.date32(), date(2024, 2, 29), "2024-02-29"),
    "clock": (pa.time64("us"), time(9, 30), "09:30:00"),
    "naive": (pa.timestamp("us"), 1_700_000_000_500_000, "2023-11-14 22:13:20.5"),
    "zoned": (pa.timestamp("ns", "Europe/Paris"), 10**18 + 1, "2001-09-09 03:46:40.000000001+0200"),
    "span": (pa.duration("ms"), timedelta(minutes=-90), "-1:30:00"),
    "spelt": (pa.binary(), "é".encode(), "é"),
    "blob": (pa.binary(), b"\xff\x00", "ff00"),
    "uuid": (pa.uuid(), _UUID.bytes, str(_UUID)),
    "tags": (pa.list_(pa.string()), ["a", None], '["a",null]'),
    "vector": (pa.list_(pa.float32(), 2), [0.1, 2], "[0.1,2.0]"),
    "nested": (
        pa.struct({"on": pa.list_(pa.date32()), "by": pa.string()}),
        {"on": [date(2024, 1, 2)], "by": None},
        '{"on":["2024-01-02"],"by":null}',
    ),
    "counts": (pa.map_(pa.int32(), pa.string()), [(1, "one")], '{"1":"one"}'),
    "nothing": (pa.null(), None, ""),
}


def every_type():
    """A row of values, a row of nulls, and the values again."""
    columns = {name: pa.array([it, None, it], kind) for name, (kind, it, _) in TYPES.items()}
    return pa.table({"id": [1, 2, 3], **columns})


def parquet_bytes(table, **options):
    table = table if isinstance(table, pa.Table) else pa.table(table)
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()
