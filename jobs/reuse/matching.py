"""Matches a job's requests with the answers of earlier jobs, on disk and a section at a time."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from batchmill.jobs import logs
from batchmill.jobs.endpoints import fingerprint_of
from batchmill.jobs.errors import JobNotFound, StoreUnavailable, UnknownFormat
from batchmill.jobs.records import parse_head
from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.jobs.results.downloads import final_file, results_so_far
from batchmill.jobs.reuse import candidates
from batchmill.jobs.reuse.candidates import Origin
from batchmill.jobs.reuse.earlier import EarlierJob
from batchmill.jobs.reuse.keys import answer_key, model_key
from batchmill.jobs.reuse.scratch import Scratch
from batchmill.jobs.state import shard_files, transitions
from batchmill.jobs.state.job import OUTPUT, REUSED_FROM, Job
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.store import Store

_SCHEMA = """
CREATE TABLE answers (key BLOB, kind INTEGER, origin INTEGER, text BLOB, UNIQUE (key, kind));
BEGIN
"""


def attach(store: Store, job: Job, *histories: Iterable[EarlierJob]) -> None:
    """Give the job's shards their candidates, and note in its origin which jobs were read.

    Each history is newest first, and is read up to the first job that ran all its lines: one that
    failed or was cancelled must not hide the answers before it.
    """
    models = {model_key(model) for model in job.models}
    answers, used = _Answers(job, models), dict[str, str]()
    try:
        for history in histories if job.shards else ():
            for earlier in history:
                is_alike = not models.isdisjoint(map(model_key, earlier.job.models))
                if not is_alike or earlier.job.token == job.token:
                    continue
                if earlier.job.token not in used:
                    if not answers.add(earlier):
                        continue
                    used[earlier.job.token] = earlier.job.id
                if earlier.has_run_every_line():
                    break
        for shard in range(len(job.shards) if answers.origins else 0):
            candidates.write(store, job, shard, answers.origins, answers.matches(store, shard))
    except sqlite3.OperationalError as error:
        raise StoreUnavailable(
            f"Cannot keep the earlier answers in a temporary file: {error}. "
            "Set SQLITE_TMPDIR to a folder with room for them."
        ) from error
    if used:
        job.origin[REUSED_FROM] = ",".join(used.values())


class _Answers(Scratch):
    """Earlier answers by key. Of those that a worker could not tell apart, the first is kept."""

    def __init__(self, job: Job, models: Collection[bytes]) -> None:
        super().__init__(_SCHEMA, cache_mb=32)
        self.origins: list[Origin] = []
        self._job = job
        self._models = models
        self._kinds: dict[tuple[object, ...], int] = {}

    def add(self, earlier: EarlierJob) -> bool:
        """Returns whether the job could be read. A damaged one gives nothing."""
        store, job = earlier.store, earlier.job
        try:
            if not final_manifest(store, job.id):
                with suppress(shard_files.MissingObject):  # it has ended meanwhile
                    manifest, records = results_so_far(store, job.id)
                    results = ((number, text) for number, failed, text in records if not failed)
                    self._add(earlier, manifest, results)
                    return True
            if not (final := final_manifest(store, job.id)):
                raise JobNotFound(job.id)
            lines = final_file(store, final, OUTPUT, parse_head)
            self._add(earlier, final, ((head["line"], text) for head, text in lines))
        except (JobNotFound, UnknownFormat) as error:
            logs.warning("not_reused", f"{error} Its answers are not reused.", job=job.id)
            return False
        return True

    def matches(self, store: Store, shard: int) -> Iterator[tuple[int, int, bool, bytes]]:
        job = self._job
        model = model_key(job.models[job.shards[shard].model])
        query = "SELECT origin, text FROM answers WHERE key = ? ORDER BY kind"
        for line in shard_files.read_shard(store, job, shard):
            with suppress(InvalidRequest):
                key, wants_json = answer_key(model, line, job.options.seed)
                for origin, text in self.db.execute(query, [key]):
                    yield line.number, origin, wants_json, text

    def _add(
        self, earlier: EarlierJob, manifest: Manifest, results: Iterable[tuple[int, bytes]]
    ) -> None:
        # The results were found by the job's id, which another job may have taken since.
        if not transitions.has_state(earlier.store, earlier.job):
            raise JobNotFound(earlier.job.id)
        first, exact, date = len(self.origins), earlier.needs_same_fingerprint, earlier.job.date
        places = {}
        for provenance in manifest.provenance:
            facts = provenance.system_fingerprint, exact, date == self._job.date
            kind = self._kinds.setdefault(facts, len(self._kinds))
            places[provenance.system_fingerprint] = kind, len(self.origins)
            origin = Origin(provenance=provenance, date=date, needs_same_fingerprint=exact)
            self.origins.append(origin)
        rows = (
            (key, *place, text)
            for key, text in _joined(self._keys(earlier), results)
            if (place := places.get(fingerprint_of(text)))
        )
        try:
            self.db.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", rows)
        except (JobNotFound, UnknownFormat):  # a file's checksum is known only at its end
            self.db.execute("DELETE FROM answers WHERE origin >= ?", [first])
            raise

    def _keys(self, earlier: EarlierJob) -> Iterator[tuple[int, bytes]]:
        """The number and key of each of its requests that is for one of our models, in order."""
        job = earlier.job
        models = [model_key(model) for model in job.models]
        for section, shards in shard_files.sections(job):
            keys = {}
            for line, model, _ in shard_files.read_requests(earlier.store, job, section, shards):
                if models[model] in self._models:
                    with suppress(InvalidRequest):
                        keys[line.number] = answer_key(models[model], line, job.options.seed)[0]
            yield from sorted(keys.items())


def _joined(
    keys: Iterator[tuple[int, bytes]], results: Iterable[tuple[int, bytes]]
) -> Iterator[tuple[bytes, bytes]]:
    """The key and text of each result that has a key. Both come in order of their lines."""
    at, key = 0, b""
    for number, text in results:
        while at < number:
            at, key = next(keys, (1 << 62, b""))
        if at == number:
            yield key, text
