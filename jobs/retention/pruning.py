"""One pass over what is old. It starts at the cutoff in each index, and reads nothing newer."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from batchmill.jobs.errors import Damaged, JobNotFound, NewerFormat, StoreError, StoreUnavailable
from batchmill.jobs.evaluation.reports import ledger, runs
from batchmill.jobs.files import uploads
from batchmill.jobs.retention import removal
from batchmill.jobs.retention.needs import Kind, Needs
from batchmill.jobs.state import catalog
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.store import Store

_NEEDS_FRESH_SECONDS = 5
_ORPHAN_SECONDS = 86_400  # until then, content with no metadata may be an upload that is ending


class Old(NamedTuple):
    kind: Kind
    id: str
    ended_at: float
    mark: str
    kept_because: str | None = None


class Pruning:
    """Iterating removes what is old, and yields it with what had to stay."""

    def __init__(
        self,
        store: Store,
        older_than: float,
        dry_run: bool = False,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self.troubles: list[str] = []  # one thing's trouble does not stop the others
        self._store = store
        self._cutoff = max(time.time() - older_than, 0)
        self._dry_run = dry_run
        self._give_up = give_up
        self._removed_reports: set[str] = set()
        self._needs: Needs | None = None
        self._needs_read_at = 0.0

    def __iter__(self) -> Iterator[Old]:
        for candidates in (self._reports(), self._jobs(), self._uploads()):
            for old in candidates:
                needs = self._current_needs()
                if trouble := needs.unknown.get(old.kind):
                    self.troubles.append(trouble)
                    break
                if reason := needs.reasons.get((old.kind, old.id), old.kept_because):
                    yield old._replace(kept_because=reason)
                    continue
                with self._guarded():
                    if not self._dry_run:
                        removal.remove(self._store, old.mark)
                    if old.kind == "report":
                        self._removed_reports.add(old.id)
                    yield old

    def _current_needs(self) -> Needs:
        """They are read again during a long pass, as new work may have begun."""
        if self._needs is None or time.monotonic() > self._needs_read_at + _NEEDS_FRESH_SECONDS:
            self._needs = Needs(self._store)
            self._needs_read_at = time.monotonic()
        return self._needs

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with suppress(JobNotFound, NewerFormat):
                yield
        except StoreUnavailable:
            raise
        except (Damaged, StoreError) as error:
            self.troubles.append(str(error))

    def _reports(self) -> Iterator[Old]:
        store = self._store
        for run in runs.recent(store, after=catalog.newest_first(self._cutoff)):
            if self._give_up():
                return
            if run.finished_at is not None and run.finished_at < self._cutoff:
                is_settled = not run.checkpoint or self._is_in_ledger(run.id)
                reason = None if is_settled else "its checkpoint would be scored again"
                yield Old(
                    "report", run.id, run.finished_at, removal.report_mark(run.cursor), reason
                )

    def _is_in_ledger(self, run_id: str) -> bool:
        with self._guarded():
            report = runs.report(self._store, run_id)
            return report is None or ledger.has(self._store, report)
        return False

    def _jobs(self) -> Iterator[Old]:
        start = catalog.created_key(self._cutoff, "", "")
        for job_id, token in catalog.created(self._store, after=start):
            if self._give_up():
                return
            with self._guarded():
                if old := self._old_job(job_id, token):
                    yield old

    def _old_job(self, job_id: str, token: str) -> Old | None:
        job = catalog.load(self._store, job_id)
        manifest = final_manifest(self._store, job_id) if job.token == token else None
        ended_at = manifest.timing.finished_at if manifest else None
        if ended_at is None or ended_at >= self._cutoff:
            return None
        run_id, reason = job.origin.get("evaluation", job.id), None
        is_reported = job.is_evaluation and run_id not in self._removed_reports
        if is_reported and self._store.size_of(runs.folder_of(run_id) + runs.REPORT) is not None:
            reason = f"the report {run_id} stays"
        return Old("job", job.id, ended_at, removal.job_mark(catalog.Listing.of(job)), reason)

    def _uploads(self) -> Iterator[Old]:
        orphaned_before = min(self._cutoff, time.time() - _ORPHAN_SECONDS)
        for file_id, created_at in uploads.older_than(self._store, self._cutoff, orphaned_before):
            if self._give_up():
                return
            yield Old("upload", file_id, created_at, removal.upload_mark(file_id))
