"""Turns whatever names an input into files that the reader can open."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

from batchmill.jobs import paths, streams
from batchmill.jobs.errors import InputRefused, StoreError, StoreUnavailable
from batchmill.jobs.inputs import InputFile, is_input_name
from batchmill.jobs.options import JobOptions
from batchmill.jobs.store import Store, open_store
from batchmill.jobs.submit.objects import inline_file, with_prompts

# The last is that of a lazy frame of Polars.
_TABLE_METHODS = ("__arrow_c_stream__", "__arrow_c_array__", "collect_schema")


class Table(Protocol):
    """A table or a column of pandas, Polars or Arrow, or of any library with Arrow's interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Input = str | os.PathLike[str] | BinaryIO | Table | Iterable[Any]


def files_of(input: Input, options: JobOptions) -> tuple[list[InputFile], JobOptions]:
    """The files, and the options with which to read them."""
    if not any(hasattr(type(input), name) for name in _TABLE_METHODS):
        return _plain_files(input, options), options
    from batchmill.jobs.submit.frames import table_file  # pyarrow is slow to import

    file, options = table_file(input, options)
    return [file], options


def _plain_files(input: Input, options: JobOptions) -> list[InputFile]:
    if isinstance(input, str | os.PathLike):
        return input_files(input)
    if isinstance(input, io.TextIOBase):
        return [inline_file(input)]
    if not hasattr(input, "read"):
        if isinstance(input, Mapping | bytes) or not _is_iterable(input):
            raise InputRefused(
                f"The input cannot be of type {type(input).__name__}: give a path, a table, or a "
                "list of prompts, requests or rows."
            )
        return [inline_file(with_prompts(cast("Iterable[Any]", input), options))]
    name = Path(str(getattr(input, "name", "stream"))).name
    # The wrapper leaves it to the caller to close the stream.
    return [InputFile(name, lambda: streams.as_file(streams.chunks_of(cast("BinaryIO", input))))]


def input_files(address: str | os.PathLike[str]) -> list[InputFile]:
    """A file or a folder, "-" for standard input, or an S3 object or prefix."""
    address = os.fspath(address)
    if address == "-":
        return [InputFile("stdin", lambda: sys.stdin.buffer)]
    if address.startswith("s3://"):
        return _s3_files(address)
    path = paths.expand(address)
    if not address or not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise)
        raise InputRefused(f"The input {address!r} does not exist.")
    if not path.is_dir():
        return [_local_file(path, path.name)]
    names = (str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
    return [_local_file(path / name, name) for name in _inputs_among(names, address)]


def stored_file(store: Store, key: str, name: str) -> InputFile:
    def open_object() -> BinaryIO:
        if stream := store.open(key):
            return stream
        raise InputRefused(f"The input {store.address}/{key} does not exist.")

    return InputFile(name, open_object)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _s3_files(address: str) -> list[InputFile]:
    bucket_name, _, key = address.removeprefix("s3://").partition("/")
    bucket = open_store(f"s3://{bucket_name}")
    if key and not key.endswith("/"):
        if _is_object(bucket, key):
            return [stored_file(bucket, key, key.rpartition("/")[2])]
        key += "/"
    names = (entry.key.removeprefix(key) for entry in bucket.entries(key))
    return [stored_file(bucket, key + name, name) for name in _inputs_among(names, address)]


def _is_object(bucket: Store, key: str) -> bool:
    """Whether `key` names one object, and not a prefix that lacks its final slash."""
    try:
        stream = bucket.open(key)
    except StoreUnavailable:
        raise
    except StoreError:
        with suppress(StoreError):  # a policy for `inputs/*` denies the key `inputs`
            if any(bucket.entries(key + "/")):
                return False
        raise
    if stream is None:
        return False
    with stream:
        has_data = bool(stream.read(1))
    # Some stores answer for a prefix with an empty object.
    return has_data or not any(bucket.entries(key + "/"))


def _inputs_among(names: Iterable[str], address: str) -> list[str]:
    names = list(names)
    if any(name.startswith(("_delta_log/", ".hoodie/")) for name in names):
        raise InputRefused(
            f"The input {address!r} is a Delta Lake or Hudi table, whose files also hold rows that "
            "were deleted: export it as plain Parquet."
        )
    if inputs := sorted(name for name in names if all(map(is_input_name, name.split("/")))):
        return inputs
    raise InputRefused(f"The input {address!r} does not exist, or holds no files.")


def _local_file(path: Path, name: str) -> InputFile:
    def open_path() -> BinaryIO:
        try:
            return path.open("rb")
        except OSError as error:
            raise InputRefused(f"Cannot read {path}: {error.strerror}.") from None

    return InputFile(os.fsencode(name).decode(errors="replace"), open_path)
