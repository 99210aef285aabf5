"""A job's three files, into a folder. Each appears whole, and the manifest last."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from batchmill.jobs import catalog
from batchmill.jobs.assembly import Digest
from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.job import ERRORS, MANIFEST, OUTPUT, job_key
from batchmill.jobs.leases import MissingPiece
from batchmill.jobs.ledger import Ledger
from batchmill.jobs.manifest import Manifest, current_manifest
from batchmill.jobs.ordering import OrderedRecords
from batchmill.jobs.records import Recorded
from batchmill.jobs.store import Store
from batchmill.jobs.store.folder import Draft, FolderStore


def open_result(store: Store, job_id: str, name: str, start: int = 0) -> BinaryIO:
    if stream := store.open(job_key(job_id, name), start):
        return stream
    raise MissingPiece(f"{store.address}/{job_key(job_id, name)} has been deleted.")


def results_so_far(store: Store, job_id: str) -> tuple[Manifest, Iterator[Recorded]]:
    """Of an unfinished job. The records raise MissingPiece if it ends while they are read."""
    job = catalog.load(store, job_id)
    survey, state = Ledger(store, job).survey(), job.read_state(store)
    records = OrderedRecords(store, survey, state.ending, partial=True)
    return current_manifest(survey, state), iter(records)


def download_final(store: Store, manifest: Manifest, folder: Path) -> None:
    FolderStore(str(folder)).delete(MANIFEST)
    for name in (OUTPUT, ERRORS, MANIFEST):
        digest = hashlib.sha256()
        with open_result(store, manifest.id, name) as stream, Draft(folder / name) as draft:
            while block := stream.read(1 << 20):
                digest.update(block)
                draft.write(block)
            if name != MANIFEST and digest.hexdigest() != manifest.files[name].sha256:
                raise UnknownFormat(f"The store's {name} does not match its manifest's SHA-256.")
            draft.overwrite()


def download_partial(records: Iterable[Recorded], manifest: Manifest, folder: Path) -> Manifest:
    destination = FolderStore(str(folder))
    destination.delete(MANIFEST)
    names, digests = (OUTPUT, ERRORS), (Digest(), Digest())
    with ExitStack() as stack:
        drafts = [stack.enter_context(Draft(folder / name)) for name in names]
        for _, failed, text in records:
            drafts[failed].write(text)
            digests[failed].add(text)
        for draft in drafts:
            draft.overwrite()
    manifest.files = {name: digest.facts() for name, digest in zip(names, digests, strict=True)}
    destination.put(MANIFEST, manifest.encode())
    return manifest
