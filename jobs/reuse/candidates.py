"""A shard's candidates: earlier answers to its requests, copied into the job at submission.

Only a worker knows what the model is now, so it decides which of them still hold. The object's
first row lists the origins. Each other row has a line's number, the index of an origin, 1 if the
answer was to be JSON, and the earlier record, with tabs between.
"""

import datetime
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter

from batchmill.jobs.errors import Damaged
from batchmill.jobs.reuse.scratch import Texts
from batchmill.jobs.state.counts import Provenance
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import Checksum, verified

# The facts of a provenance that say what the model is. The others say what ran it.
MODEL_FACTS = ("revision", "dtype", "quantization", "quantized_at_load", "kv_dtype")


class Origin(BaseModel):
    """What gave an earlier answer."""

    model_config = ConfigDict(defer_build=True)

    provenance: Provenance
    date: datetime.date
    needs_same_fingerprint: bool

    def fits(self, now: Provenance) -> bool:
        facts = ("system_fingerprint",) if self.needs_same_fingerprint else MODEL_FACTS
        return all(getattr(self.provenance, name) == getattr(now, name) for name in facts)


class Candidate(NamedTuple):
    origin: Origin
    wants_json: bool
    key: int  # of its record in `Candidates.texts`


class Candidates(NamedTuple):
    by_line: dict[int, list[Candidate]]  # the newest first
    texts: Texts


_ORIGINS = TypeAdapter(list[Origin], config=ConfigDict(defer_build=True))


def write(
    store: Store,
    job: Job,
    shard: int,
    origins: Sequence[Origin],
    rows: Iterable[tuple[int, int, bool, bytes]],
) -> None:
    """Store a shard's candidates if it has any, and enter their checksum in the job."""
    encoded = (b"%d\t%d\t%d\t%b" % row for row in rows)
    if (first := next(encoded, None)) is None:
        return
    key, checksum = job.candidates_key(shard), Checksum()
    if job.checksum_of(key):
        store.delete(key)
    with store.upload(key) as upload:
        for data in chain([_ORIGINS.dump_json(list(origins)) + b"\n", first], encoded):
            upload.write(data)
            checksum.update(data)
        upload.commit()
    job.note_checksum(key, str(checksum))


def read(store: Store, job: Job, shard: int) -> Candidates | None:
    """Raises Damaged."""
    key = job.candidates_key(shard)
    if (expected := job.checksum_of(key)) is None:
        return None
    address = f"{store.address}/{key}"
    if (stream := store.open(key)) is None:
        raise Damaged(f"{address} has been deleted.")
    found = Candidates({}, Texts())
    try:
        with verified(stream, expected, address) as rows:
            origins = _ORIGINS.validate_json(rows.readline())
            for place, row in enumerate(rows):
                number, origin, wants_json, text = row.split(b"\t", 3)
                candidate = Candidate(origins[int(origin)], wants_json == b"1", place)
                found.by_line.setdefault(int(number), []).append(candidate)
                found.texts.put(place, 0, text)
    except (ValueError, IndexError):
        raise Damaged(f"{address} is damaged.") from None
    return found
