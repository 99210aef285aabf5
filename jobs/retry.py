"""Stages a finished job again: its records stay, but for the failures that are to run anew."""

import heapq
from collections.abc import Collection, Iterator
from itertools import islice

import orjson

from batchmill.jobs import identity
from batchmill.jobs.downloads import open_result
from batchmill.jobs.job import ERRORS, OUTPUT, Job
from batchmill.jobs.leases import MissingPiece, read_shard
from batchmill.jobs.ordering import sections
from batchmill.jobs.records import Recorded
from batchmill.jobs.staging import Staging
from batchmill.jobs.store import Store


def stage_retry(store: Store, old: Job, job_id: str, codes: Collection[str]) -> Job:
    state = old.read_state(store)
    assert state.ending is not None, "the job has not ended"
    tally = state.ending.tally
    options = old.options.model_copy(update={"date": old.date, "expires_in": None})
    with Staging(store, job_id, options, {"via": "retry", "retry_of": old.id}) as staging:
        staging.job.endpoints = list(old.endpoints)
        kept_errors = {code: n for code, n in tally.error_counts.items() if code not in codes}
        staging.job.settled = tally.model_copy(
            update={"error_counts": kept_errors, "load_seconds": 0}, deep=True
        )
        # A model that gave results must not move; one that gave none may have been mended.
        staging.job.models = [
            model.model_copy(update={"revision": state.pins.get(index, model.revision)})
            if identity.may_have_results(old, state, tally, index)
            else model
            for index, model in enumerate(old.models)
        ]
        records = heapq.merge(_read(store, old, OUTPUT), _read(store, old, ERRORS))
        for section, shards in sections(old):
            requests = None
            count = old.sections[section].settled_lines + sum(old.shards[it].lines for it in shards)
            for record in islice(records, count):
                if not record.failed or orjson.loads(record.text)["error"]["code"] not in codes:
                    staging.add_record(record)
                    continue
                requests = requests or {
                    line.number: (line, old.shards[shard].model, b"%08d %08d" % (shard, place))
                    for shard in shards
                    for place, line in enumerate(read_shard(store, old, shard))
                }
                staging.add_request(*requests[record.number])
        job = staging.finish(f"retry of {old.token}")
        if job.total != old.total:
            raise MissingPiece(f"The result files of the job {old.id!r} have been altered.")
        return job


def _read(store: Store, job: Job, name: str) -> Iterator[Recorded]:
    with open_result(store, job.id, name) as stream:
        for text in stream:
            yield Recorded(orjson.loads(text)["line"], name == ERRORS, text)
