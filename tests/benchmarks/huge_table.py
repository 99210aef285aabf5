"""A huge Parquet file through `batchmill run` on the echo engine: memory, and every row checked.

    python -P tests/benchmarks/huge_table.py [labels] [embeddings] [--rows 1000000] [--folder DIR]

The input is one row group. A million embeddings of 384 numbers need about 20 GB of disk, which is
freed afterwards. The exit status is 1 if a row is wrong, or if its processes together pass 500 MB.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import orjson

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from processes import background, peak_and_cpu

from testkit import echo

LIMIT_MB = 500
WIDTH = 384
LABELS = ("good", "fair", "poor")
FLAGS = {"labels": ["--labels", ",".join(LABELS)], "embeddings": ["--embed"]}
_COMMAND = (sys.executable, "-P", __file__)


def vector(number):
    import numpy as np

    return np.sin(np.arange(1, WIDTH + 1) * (number + 0.5)).astype("<f4")


class TableServer(echo.EchoServer):
    """Gives a label or a vector that follows from the number with which the prompt starts."""

    def submit(self, key, request, *more, **named):
        if hasattr(request, "inputs"):
            request = argparse.Namespace(prompts=request.inputs)
        super().submit(key, request, *more, **named)

    def _answer(self, prompt, is_chat, *more):
        number, body = int(prompt.split()[0]), super()._answer(prompt, is_chat, *more)
        if is_chat:
            (choice,), label = body["choices"], LABELS[number % 3]
            choice["message"]["content"] = label
            choice["label_probabilities"] = {it: 0.5 if it == label else 0.25 for it in LABELS}
            return body
        numbers = orjson.Fragment(orjson.dumps(vector(number), option=orjson.OPT_SERIALIZE_NUMPY))
        data = [{"object": "embedding", "index": 0, "embedding": numbers}]
        return {"object": "list", "usage": body["usage"], "data": data}


def write_input(path, rows):
    """Texts of about 300 bytes, and 256 bytes that no template reads and nothing compresses."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    blobs = [None, pa.py_buffer(random.bytes(256 * rows))]
    columns = {
        "id": np.arange(rows),
        "text": [
            f"{row} is on topic {row % 97}. " + "Some more words. " * 16 for row in range(rows)
        ],
        "at": pa.array(random.integers(0, 10**18, rows), pa.timestamp("ns", "UTC")),
        "price": pa.array(random.integers(0, 10**6, rows)).cast(pa.decimal128(22, 2)),
        "tags": [["a", "b"][: row % 3] for row in range(rows)],
        "thumbnail": pa.Array.from_buffers(pa.binary(256), rows, blobs),
    }
    pq.write_table(pa.table(columns), path, row_group_size=rows)
    assert pq.read_metadata(path).num_row_groups == 1


def check(source, table, kind):
    import numpy as np
    import pyarrow.parquet as pq

    given = pq.read_table(source)
    rows = 0
    for batch in pq.ParquetFile(table).iter_batches(10_000):
        own = given.slice(rows, len(batch)).combine_chunks().to_batches()[0]
        assert batch.select(given.column_names).equals(own)
        assert batch["error_code"].null_count == len(batch)
        numbers = range(rows, rows := rows + len(batch))
        if kind == "labels":
            assert batch["label"].to_pylist() == [LABELS[number % 3] for number in numbers]
        else:
            expected = np.concatenate(list(map(vector, numbers)))
            assert np.array_equal(batch["embedding"].flatten().to_numpy(), expected)
    assert rows == len(given)


def apart(function, *arguments):
    """Call it in another process, as a child's peak starts at the size of its parent."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def run(source, out, kind):
    """The peak in MB of the command and its runner together, and their CPU seconds."""
    command = [*_COMMAND, "run", source, "--out", out, "--model", "echo", "--format", "parquet"]
    command += ["--template", "{{ text }}", "--id-column", "id", *FLAGS[kind]]
    with background(command, {"ECHO_ROOM": "2048"}) as process:
        return peak_and_cpu(process)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="labels|embeddings", default=list(FLAGS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--folder", help="Where the files go. Default: the temporary folder.")
    options = parser.parse_args()
    for kind in options.kinds:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source, table = Path(folder, "input.parquet"), Path(folder, "out/results.parquet")
            apart(write_input, source, options.rows)
            peak, seconds = run(source, table.parent, kind)
            print(
                f"{kind}: {options.rows:,} rows, {source.stat().st_size / 1e6:,.0f} MB in and "
                f"{table.stat().st_size / 1e6:,.0f} MB out, {seconds:,.0f} CPU seconds, and a "
                f"peak of {peak:.0f} MB",
                flush=True,
            )
            apart(check, source, table, kind)
        print("Each row has its own cells, and the right answer.", flush=True)
        if peak > LIMIT_MB:
            sys.exit(f"That is more than {LIMIT_MB} MB.")


if __name__ == "__main__":
    if sys.argv[1:2] in (["run"], ["--as-runner"]):
        echo.COMMAND, echo.EchoServer = _COMMAND, TableServer
        sys.exit(echo.main())
    main()
