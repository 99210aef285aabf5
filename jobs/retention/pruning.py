"""One pass over what is old. It starts at the cutoff in each index, and reads nothing newer."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple, TypeVar

from batchmill.jobs.errors import Damaged, NewerFormat, StoreError, StoreUnavailable
from batchmill.jobs.evaluation.reports import ledger, runs
from batchmill.jobs.evaluation.reports.report import RunSummary
from batchmill.jobs.files import uploads
from batchmill.jobs.retention import Kind, removal
from batchmill.jobs.retention.needs import Needs, UnknownNeeds
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job, work_folder
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document

Item = TypeVar("Item")

_AT_ONCE = 16
_MOST_FAILURES = 20  # a store that refuses so many removals would refuse the rest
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
        self.has_given_up = False
        self._store = store
        self._cutoff = max(time.time() - older_than, 0)
        self._dry_run = dry_run
        self._give_up = give_up
        self._listed_reports: set[str] = set()  # those that a dry run would have removed

    def __iter__(self) -> Iterator[Old]:
        store, cutoff = self._store, self._cutoff
        with suppress(Damaged):  # this refuses a later release's store, whose needs are unknown
            Document.read(store, "store.json")
        summaries = runs.recent(store, after=catalog.newest_first(cutoff))
        yield from self._prune("report", summaries, self._old_report)
        jobs = catalog.created_before(store, cutoff)
        yield from self._prune("job", jobs, self._old_job)
        files = uploads.older_than(store, cutoff, min(cutoff, time.time() - _ORPHAN_SECONDS))
        yield from self._prune(
            "upload", files, lambda it: Old("upload", *it, removal.upload_mark(it[0]))
        )

    def _prune(
        self, kind: Kind, items: Iterator[Item], inspect: Callable[[Item], Old | None]
    ) -> Iterator[Old]:
        def read(item: Item) -> Old | None:
            with self._guarded():
                return inspect(item)
            return None

        store, needs, failures = self._store, Needs(self._store, kind), 0
        while failures < _MOST_FAILURES and (batch := list(islice(items, _AT_ONCE))):
            if self._give_up():
                self.has_given_up = True
                return
            found = list(filter(None, store.map(read, batch)))
            try:
                reasons = needs.current() if found else {}
            except UnknownNeeds as error:
                self.troubles.append(str(error))
                return
            found = [it._replace(kept_because=reasons.get(it.id, it.kept_because)) for it in found]
            outcomes = store.map(self._remove_unless_kept, found)
            failures += outcomes.count(None)
            yield from filter(None, outcomes)

    def _remove_unless_kept(self, old: Old) -> Old | None:
        """Returns None if the store refuses."""
        with self._guarded():
            if not old.kept_because:
                if not self._dry_run:
                    removal.remove(self._store, old.mark)
                elif old.kind == "report":
                    self._listed_reports.add(old.id)
            return old
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with suppress(NewerFormat):
                yield
        except StoreUnavailable:
            raise
        except (Damaged, StoreError) as error:
            self.troubles.append(str(error))

    def _old_report(self, run: RunSummary) -> Old | None:
        if run.finished_at is None or run.finished_at >= self._cutoff:
            return None
        report = reason = None
        with suppress(Damaged):  # no other command removes a damaged report
            report = runs.report(self._store, run.id)
        if report and report.checkpoint and not ledger.has(self._store, report):
            reason = "its checkpoint would be scored again"
        return Old("report", run.id, run.finished_at, removal.report_mark(run.cursor), reason)

    def _old_job(self, listing: catalog.Listing) -> Old | None:
        job = catalog.find(self._store, listing.id)
        if job is None or job.token != listing.token:
            self._drop_if_stale(listing)
            return None
        manifest = final_manifest(self._store, job.id)
        ended_at = manifest.timing.finished_at if manifest else None
        if ended_at is None or ended_at >= self._cutoff:
            return None
        mark = removal.job_mark(catalog.Listing.of(job))
        return Old("job", job.id, ended_at, mark, self._need_of_its_run(job))

    def _need_of_its_run(self, job: Job) -> str | None:
        run_id = job.origin.get("evaluation", job.id)
        if not job.is_evaluation or run_id in self._listed_reports:
            return None
        if runs.is_active(self._store, run_id):  # asked first, as the run may end meanwhile
            return f"the evaluation {run_id} has not ended"
        if self._store.size_of(runs.folder_of(run_id) + runs.REPORT) is not None:
            return f"the report {run_id} stays"
        return None

    def _drop_if_stale(self, listing: catalog.Listing) -> None:
        """A bucket's lifecycle rule leaves a job's index entry, which every pass would read."""
        store = self._store
        if not self._dry_run and not any(store.entries(work_folder(listing.id, listing.token))):
            store.delete(listing.created_key)
            store.delete_empty_parents(listing.created_key)
