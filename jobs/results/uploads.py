"""Copies downloaded results to an S3 prefix. Each file appears whole, and the manifest last."""

from pathlib import Path

from batchmill.jobs.errors import StoreError
from batchmill.jobs.results.table_files import remove_stale_tables
from batchmill.jobs.state.job import MANIFEST
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store
from batchmill.jobs.streams import chunks_of


def upload_results(folder: Path, manifest: Manifest, destination: Store) -> None:
    remove_stale_tables(destination, manifest)
    destination.delete(MANIFEST)
    for path in sorted(folder.iterdir(), key=lambda path: (path.name == MANIFEST, path.name)):
        with path.open("rb") as file, destination.upload(path.name, path.stat().st_size) as upload:
            for block in chunks_of(file):
                upload.write(block)
            destination.delete(path.name)  # an upload replaces nothing
            if not upload.commit() and destination.size_of(path.name) != path.stat().st_size:
                raise StoreError(f"Something else is writing {destination.address}/{path.name}.")
