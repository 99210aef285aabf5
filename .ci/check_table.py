"""Checks the README's rows, given on standard input, against the quick start's table."""

import sys

import pyarrow.parquet as pq

TOLERANCE = 0.02  # bfloat16 rounds differently on each instruction set

shown = [line.strip("| \n").split(" | ") for line in sys.stdin]
rows = pq.read_table(sys.argv[1]).to_pylist()
assert shown and not any(row["error"] for row in rows)
for (*cells, confidence), row in zip(shown, rows[: len(shown)], strict=True):
    assert cells == [row[name] for name in ("id", "product", "text", "label")], row
    assert abs(float(confidence) - row["confidence"]) < TOLERANCE, row
print(f"The README's {len(shown)} rows are those of {sys.argv[1]}.")
