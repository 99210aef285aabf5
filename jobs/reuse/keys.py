"""The key under which an answer is found again: all that decides it, as far as a submitter knows.

The rest is for a worker to compare: the model's revision, its type, and the date if it is read.
"""

import hashlib

import orjson

from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.endpoints.identity import request_digest
from batchmill.jobs.records import Line
from batchmill.jobs.settings import is_hub_id
from batchmill.jobs.state.job import JobModel


def model_key(model: JobModel) -> bytes:
    """A branch or a tag is left out, since only the commit behind it counts."""
    location = model.location.partition("@")[0] if is_hub_id(model.location) else model.location
    return orjson.dumps([location, model.quantize, model.kv_dtype])


def answer_key(model: bytes, line: Line, job_seed: int) -> tuple[bytes, bool]:
    """The key, and whether the answer is to be JSON. Raises InvalidRequest."""
    body = orjson.loads(line.body)
    digest, request = request_digest(line.url, body), parse_request(line.url, body)
    seed = b"%d" % line.seed(job_seed) if request.uses_job_seed else b""
    return hashlib.blake2b(digest + model + seed, digest_size=16).digest(), request.wants_json
