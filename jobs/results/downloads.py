"""Reads a job's results, or downloads them. Each file appears whole, and the manifest last."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import Record, Recorded, parse_record
from batchmill.jobs.results.merge import OrderedRecords
from batchmill.jobs.results.salvage import load_or_salvage
from batchmill.jobs.results.table_files import remove_stale_tables
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, job_key
from batchmill.jobs.state.manifest import Manifest, current_manifest, final_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.state.result_files import FileDigest, open_result
from batchmill.jobs.state.shard_files import MissingObject
from batchmill.jobs.state.transitions import read_state
from batchmill.jobs.store import Store
from batchmill.jobs.store.folder import Draft, FolderStore
from batchmill.jobs.streams import chunks_of


def final_records(
    store: Store, manifest: Manifest, parse: Callable[[bytes], Record] = parse_record
) -> Iterator[tuple[Record, bytes]]:
    """A finished job's records and their texts, in input order. Raises as `final_file` does."""
    files = (final_file(store, manifest, name, parse) for name in (OUTPUT, ERRORS))
    return heapq.merge(*files, key=lambda pair: pair[0]["line"])


def final_file(
    store: Store, manifest: Manifest, name: str, parse: Callable[[bytes], Record]
) -> Iterator[tuple[Record, bytes]]:
    """Raises Damaged at a line that is no record, or else at the end of a file that has changed."""
    digest = hashlib.sha256()
    with open_result(store, manifest.id, name) as stream:
        for text in stream:
            digest.update(text)
            try:
                yield parse(text), text
            except ValueError:
                raise _mismatch(store, manifest, name) from None
    if digest.hexdigest() != manifest.files[name].sha256:
        raise _mismatch(store, manifest, name)


def remaining_records(store: Store, job_id: str) -> Iterator[Recorded]:
    """Whatever still reads as a record in a finished job's files."""

    def read(name: str) -> Iterator[Recorded]:
        with suppress(MissingObject), open_result(store, job_id, name) as stream:
            for text in stream:
                with suppress(ValueError):
                    yield Recorded(parse_record(text)["line"], name == ERRORS, text.strip() + b"\n")

    return heapq.merge(read(OUTPUT), read(ERRORS))


def results_so_far(store: Store, job_id: str) -> tuple[Manifest, OrderedRecords]:
    """An unfinished job's manifest and records. The records raise MissingObject if it ends."""
    job = load_or_salvage(store, job_id)
    progress, state = ProgressReader(store, job).snapshot(), read_state(store, job)
    return current_manifest(progress, state), OrderedRecords(store, progress, state.ending)


def download_final(store: Store, manifest: Manifest, folder: Path) -> None:
    destination = FolderStore(str(folder))
    remove_stale_tables(destination, manifest)
    destination.delete(MANIFEST)
    for name in (OUTPUT, ERRORS, MANIFEST):
        digest = hashlib.sha256()
        with open_result(store, manifest.id, name) as stream, Draft(folder / name) as draft:
            for block in chunks_of(stream):
                digest.update(block)
                draft.write(block)
            if name != MANIFEST and digest.hexdigest() != manifest.files[name].sha256:
                raise _mismatch(store, manifest, name)
            draft.overwrite()


def download_partial(records: Iterable[Recorded], manifest: Manifest, folder: Path) -> Manifest:
    destination = FolderStore(str(folder))
    digests = FileDigest(), FileDigest()
    with Draft(folder / OUTPUT) as output, Draft(folder / ERRORS) as errors:
        drafts = output, errors
        for _, failed, text in records:
            drafts[failed].write(text)
            digests[failed].add(text)
        manifest.files = {OUTPUT: digests[0].facts(), ERRORS: digests[1].facts()}
        remove_stale_tables(destination, manifest)
        destination.delete(MANIFEST)
        for draft in drafts:
            draft.overwrite()
    counts = manifest.request_counts
    counts.completed, counts.failed = (digest.lines for digest in digests)
    destination.put(MANIFEST, manifest.encode())
    return manifest


def describe_remains(store: Store, job_id: str) -> Manifest:
    """A finished job's manifest, or else what its state says."""
    with suppress(Damaged):
        if manifest := final_manifest(store, job_id):
            return manifest
    return results_so_far(store, job_id)[0]


def download_remains(store: Store, job_id: str, damage: Damaged, folder: Path) -> Manifest:
    """Fetch what is left of a finished job whose files are not whole."""
    manifest = describe_remains(store, job_id)
    manifest.warnings.insert(0, f"{damage} Records may be missing or altered.")
    return download_partial(remaining_records(store, job_id), manifest, folder)


def _mismatch(store: Store, manifest: Manifest, name: str) -> Damaged:
    return Damaged(
        f"{store.address}/{job_key(manifest.id, name)} is damaged: it does not match its "
        "manifest's SHA-256. `results --partial` fetches what is left of it."
    )
