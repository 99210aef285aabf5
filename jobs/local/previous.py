"""The jobs that `run` finds in its folder, and their moves to and from `previous/<id>/`.

Each folder there is laid out like the `--out` folder itself. Answers move only by renames, so a
crash leaves each of them in one place or the other, and the next run completes the move.
"""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import orjson

from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.launch import PREVIOUS, STATE_FOLDER
from batchmill.jobs.options import is_name
from batchmill.jobs.results.downloads import download_final, download_partial, results_so_far
from batchmill.jobs.results.table_files import tables_in
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Job
from batchmill.jobs.state.manifest import Manifest, final_manifest, read_current_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store import Store, open_store
from batchmill.jobs.store.versioned import check_store, new_token

_FILES = (OUTPUT, ERRORS, MANIFEST)  # the manifest moves last, as it says whose the others are


class LocalJob(NamedTuple):
    """A job's folder within the private store of `out`. It may be damaged."""

    out: Path
    id: str

    @property
    def store(self) -> Store:
        return open_store(str(self.out.absolute() / STATE_FOLDER))

    @property
    def folder(self) -> Path:
        return self.out / STATE_FOLDER / "jobs" / self.id

    def manifest(self) -> Manifest:
        if manifest := final_manifest(self.store, self.id):
            return manifest
        reader = ProgressReader(self.store, catalog.load(self.store, self.id))
        return read_current_manifest(self.store, reader)

    def has_answers(self) -> bool:
        """Whether the job has results, or is too damaged to tell."""
        try:
            manifest = self.manifest()
        except BatchmillError:  # only a submission that was cut short has none of these
            signs = ("job.json", OUTPUT, "work/*/state.json", "work/*/leases")
            return any(any(self.folder.glob(sign)) for sign in signs)
        # A damaged lease forgets its checkpoints, which are still there until the job ends.
        return manifest.request_counts.completed > 0 or (
            not manifest.is_finished and any(self.folder.glob("work/*/records/[0-9]*"))
        )


def jobs_in(out: Path) -> list[LocalJob]:
    """Find jobs by their folders, since a crash in a move can leave the indexes out of date."""
    folders = sorted(out.glob(f"{STATE_FOLDER}/jobs/*/"))
    return [LocalJob(out, folder.name) for folder in folders if is_name(folder.name)]


def jobs_set_aside(out: Path) -> list[LocalJob]:
    return [job for folder in sorted(out.glob(f"{PREVIOUS}/*/")) for job in jobs_in(folder)]


def make_way(out: Path, own_ids: set[str], overwrite: bool) -> list[Path]:
    """Clear `out` of all but the jobs with `own_ids`. Returns the folders that answers went to."""
    others = [job for job in jobs_in(out) if job.id not in own_ids]
    kept = [job for job in others if not overwrite and job.has_answers()]
    places = []
    with _explained(out):
        owner = owner_of_files(out)
        is_worthless = owner in [job.id for job in others if job not in kept]
        if not overwrite and (is_worthless or owner in own_ids):
            places += move_files(out, _edited_files(out), None)
        if owner not in own_ids:
            if overwrite or is_worthless:
                remove_files(out)
            places += move_files(out, _files_in(out), owner)
        for job in others:
            if job in kept:
                places.append(_set_aside(job))
            else:
                shutil.rmtree(job.folder)
    return list(dict.fromkeys(places))


def take_back(found: LocalJob, out: Path) -> None:
    """Return a job to `out` if it was set aside, and remove the copies that it left behind."""
    with _explained(out):
        if found.out != out:
            _rename(found.folder, LocalJob(out, found.id).folder)
        left = out / PREVIOUS / found.id if found.out == out else found.out
        if left.is_dir() and not jobs_in(left) and owner_of_files(left) in (found.id, None):
            for name in set(_files_in(left)).difference(_edited_files(left)):
                (left / name).unlink(missing_ok=True)
            shutil.rmtree(left / STATE_FOLDER, ignore_errors=True)
            with suppress(OSError):  # the user's own files stay
                left.rmdir()
                left.parent.rmdir()


def index_only(store: Store, job: Job) -> None:
    """Make the store's indexes list this job and no other."""
    listing = catalog.Listing.of(job)
    keys = {listing.active_key, listing.created_key}
    for key in keys:
        store.put(key, b"")
    for entry in list(store.entries("index/")):
        if entry.key not in keys:
            store.delete(entry.key)


def move_files(out: Path, names: Sequence[str], owner: str | None) -> list[Path]:
    """Move those of the files that exist, in order, to a folder where they replace nothing."""
    present = [name for name in names if (out / name).is_file()]
    if not present:
        return []
    with _explained(out):
        folder = _free_folder(out, owner or f"files_{new_token()}", present)
        for name in present:
            _rename(out / name, folder / name)
    return [folder]


def remove_files(out: Path) -> None:
    for name in _files_in(out):
        (out / name).unlink(missing_ok=True)


def discard_current(out: Path) -> None:
    """Remove the job in `out`, and `out` too unless it holds jobs that were set aside."""
    shutil.rmtree(out / STATE_FOLDER, ignore_errors=True)
    with suppress(OSError):
        remove_files(out)
        out.rmdir()


def _files_in(out: Path) -> list[str]:
    return [*tables_in(open_store(str(out.absolute()))), *_FILES]


def _set_aside(job: LocalJob) -> Path:
    moved = LocalJob(_free_folder(job.out, job.id, [job.folder.relative_to(job.out)]), job.id)
    if not (moved.out / MANIFEST).exists():
        with suppress(BatchmillError):  # the files are only a convenience: the job itself is kept
            if manifest := final_manifest(job.store, job.id):
                download_final(job.store, manifest, moved.out)
            else:
                so_far, records = results_so_far(job.store, job.id)
                download_partial(records, so_far, moved.out)
    check_store(moved.store)
    with suppress(BatchmillError):
        index_only(moved.store, catalog.load(job.store, job.id))
    _rename(job.folder, moved.folder)
    return moved.out


def _free_folder(out: Path, owner: str, names: Sequence[str | Path]) -> Path:
    folders = (out / PREVIOUS / (f"{owner}-{n}" if n > 1 else owner) for n in count(1))
    return next(folder for folder in folders if not any((folder / name).exists() for name in names))


def owner_of_files(out: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        owner: str = orjson.loads((out / MANIFEST).read_bytes())["id"]
        return owner if is_name(owner) else None
    return None


def _edited_files(out: Path) -> list[str]:
    """The result files that differ from their manifest. They are now the user's own work."""
    edited = []
    for name in (OUTPUT, ERRORS):
        with suppress(OSError, ValueError, LookupError, TypeError), (out / name).open("rb") as file:
            written = orjson.loads((out / MANIFEST).read_bytes())["files"][name]["sha256"]
            if hashlib.file_digest(file, "sha256").hexdigest() != written:
                edited.append(name)
    return edited


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


@contextmanager
def _explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchmillError(
            f"Cannot move the earlier answers in {out}: {error.filename}: {error.strerror}. "
            "None are lost."
        ) from None
