"""The tables that lie beside a job's three files. A user's own file of such a name is not one."""

from contextlib import suppress
from typing import Literal, get_args

from batchmill.jobs.state.job import MANIFEST
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store

TableFormat = Literal["parquet", "csv"]
JOB_KEY = "batchmill.job"  # in the footer of results.parquet

_CSV_START = "\ufeffline,custom_id,answer,finish_reason,".encode()
_FOOTER_BYTES = 1 << 16


def table_name(format: str) -> str:
    return f"results.{format}"


def tables_in(folder: Store) -> list[str]:
    return [table_name(each) for each in get_args(TableFormat) if _is_ours(folder, each)]


def remove_stale_tables(folder: Store, coming: Manifest) -> None:
    """Remove the tables unless the folder already has the files that are `coming`."""
    if names := tables_in(folder):
        with suppress(ValueError):
            present = (found := folder.get(MANIFEST)) and Manifest.decode(found.data)
            if present and (present.id, present.files) == (coming.id, coming.files):
                return
        for name in names:
            folder.delete(name)


def _is_ours(folder: Store, format: TableFormat) -> bool:
    name = table_name(format)
    if (size := folder.size_of(name)) is None:
        return False
    stream = folder.open(name, 0 if format == "csv" else max(size - _FOOTER_BYTES, 0))
    if stream is None:
        return False
    with stream:
        if format == "csv":
            return stream.read(len(_CSV_START)) == _CSV_START
        return JOB_KEY.encode() in stream.read()
