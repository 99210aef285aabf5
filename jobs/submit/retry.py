"""Stages a retry: a new job with the old one's records, whose retryable failures run again."""

from collections.abc import Collection
from itertools import islice

from batchmill.jobs.endpoints.identity import shared_digest
from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import INPUT_LOST, Line, Recorded, parse_head
from batchmill.jobs.results.downloads import final_records
from batchmill.jobs.reuse import earlier, matching
from batchmill.jobs.state import model_identity, shard_files, transitions
from batchmill.jobs.state.job import REUSED_FROM, Job
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.store import Store
from batchmill.jobs.submit.sharding import Staging


def stage_retry(store: Store, old: Job, job_id: str, codes: Collection[str]) -> Job:
    if old.is_stand_in:
        raise Damaged(f"The options of the job {old.id!r} were lost: submit its input again.")
    state, manifest = transitions.read_state(store, old), final_manifest(store, old.id)
    assert state.ending and manifest, "the job has not ended"
    counts = state.ending.tally
    options = old.options.model_copy(
        update={"date": old.date, "expires_in": None, "priority": old.priority}
    )
    with Staging(store, job_id, options, {"via": "retry", "retry_of": old.id}) as staging:
        staging.rows.copy_from(old)
        staging.job.format, staging.job.endpoints = old.format, list(old.endpoints)
        staging.job.cells = old.cells
        staging.job.settled = counts.model_copy(update={"load_seconds": 0}, deep=True)
        for code in codes:
            del staging.job.settled.error_counts[code]
        # A model that gave results keeps its revision; one that gave none may have been fixed.
        staging.job.models = [
            model.model_copy(update={"revision": state.pins.get(index, model.revision)})
            if model_identity.may_have_results(old, state, counts, index)
            else model
            for index, model in enumerate(old.models)
        ]
        records = final_records(store, manifest, parse_head)
        for section, shards in shard_files.sections(old):
            stored = shard_files.read_requests(store, old, section, shards)
            requests = {request[0].number: request for request in stored}
            for head, text in islice(records, shard_files.line_count(old, section, shards)):
                line, error = Line.of(head), head["error"]
                request = requests.get(line.number)
                if not error or error["code"] not in codes:
                    if request and not error:
                        staging.keep_request(*request[:2])
                    staging.add_record(line, Recorded(line.number, error is not None, text))
                elif request:
                    staging.add_request(*request, shared_digest(request[0]))
                else:
                    staging.add_failure(line, INPUT_LOST)
        job = staging.finish(f"retry of {old.token}")
        if next(records, None) or job.total != old.total:  # a file is verified at its end
            raise Damaged(f"The result files of the job {old.id!r} have been altered.")
        matching.attach(
            store, job, earlier.in_store(store, old.origin.get(REUSED_FROM, "").split(","))
        )
        return job
