"""The plain-JSON inbox on Redis. A message leaves Redis only once the store has its outcome."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from batchmill.jobs import errors, logs
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.broker.queues import Queues
from batchmill.jobs.client import Client
from batchmill.jobs.options import JobOptions, is_name
from batchmill.jobs.store.versioned import check_store, new_token

INBOX = "batchmill:inbox"
MAX_MESSAGE_BYTES = 64 << 20
_TAKEN = "batchmill:inbox:taken"  # a hash of the messages being worked on, by ticket
_MAX_CRASHES = 5

_TAKE = """
local message = redis.call('RPOP', KEYS[1])
if not message then return 0 end
redis.call('HSET', KEYS[2], ARGV[1], message)
return 1
"""


def has_new(queues: Queues) -> bool:
    with queues.connection() as server:
        return bool(server.llen(INBOX))


def backlog(queues: Queues) -> int:
    with queues.connection() as server:
        return int(server.llen(INBOX) + server.hlen(_TAKEN))


def drain(client: Client, queues: Queues, give_up: Callable[[], bool]) -> int:
    """Turn each message into a job or a rejection. Returns how many it dealt with."""
    count = 0
    for ticket in _tickets(queues, give_up):
        with _locked(queues, ticket, client.settings.lease_seconds) as is_ours:
            if is_ours and _process(client, queues, ticket):
                count += 1
    return count


def _tickets(queues: Queues, give_up: Callable[[], bool]) -> Iterator[str]:
    """The tickets that a crash or an outage left behind, and then one for each new message."""
    with queues.connection() as server:
        left_behind = sorted(ticket.decode() for ticket in server.hkeys(_TAKEN))
        yield from (ticket for ticket in left_behind if not give_up())
        for _ in range(server.llen(INBOX)):
            ticket = f"{round(time.time() * 1000)}-{new_token()}"
            if give_up() or not server.eval(_TAKE, 2, INBOX, _TAKEN, ticket):
                return
            yield ticket


@contextmanager
def _locked(queues: Queues, ticket: str, seconds: float) -> Iterator[bool]:
    """Lock a message in Redis. This only saves effort: submitting one twice is harmless."""
    key, lifetime_ms = f"{_TAKEN}:{ticket}:lock", int(seconds * 1000) + 1
    done = threading.Event()

    def renew() -> None:
        while not done.wait(seconds / 3):
            with suppress(errors.QueueUnavailable), queues.connection() as server:
                server.pexpire(key, lifetime_ms)

    with queues.connection() as server:
        if not server.set(key, 1, nx=True, px=lifetime_ms):
            yield False
            return
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield True
        finally:
            done.set()
        if not server.hexists(_TAKEN, ticket):  # else the lock's lifetime is its back-off
            server.delete(key)


def _process(client: Client, queues: Queues, ticket: str) -> bool:
    crashes_key = f"{_TAKEN}:{ticket}:crashes"
    with queues.connection() as server:
        message = server.hget(_TAKEN, ticket)
        if message is None:
            return False
        try:
            _accept_or_reject(client, ticket, message, crashes=server.incr(crashes_key) - 1)
        except (errors.StoreError, errors.QueueUnavailable) as error:
            logs.warning("inbox_delayed", str(error))
            server.delete(crashes_key)
            return False
        server.pipeline().hdel(_TAKEN, ticket).delete(crashes_key).execute()
    return True


def _accept_or_reject(client: Client, ticket: str, message: bytes, crashes: int) -> None:
    """Store the message as a job or as a rejection. Raises only for trouble that is not its own."""
    received_ms, _, token = ticket.partition("-")
    job_id = None
    try:
        if crashes >= _MAX_CRASHES:
            raise errors.InputRefused(f"{crashes} processes died while they read this message.")
        fields = _parse(message)
        job_id = fields["id"] if is_name(fields.get("id", "")) else None
        job_id = _submit(client, fields, f"batch_{token}")
    except (errors.StoreUnavailable, errors.QueueUnavailable):
        raise
    except errors.BatchmillError as error:
        reason = str(error)
    except Exception as error:
        logs.fault("inbox_fault", "A message could not be read.", job=job_id)
        reason = f"The message could not be read ({type(error).__name__})."
    else:
        logs.info("inbox_accepted", "A message became a job.", job=job_id)
        return
    check_store(client.store)  # lest the refusal came from our own store
    dead_letters.set_aside(client.store, token, int(received_ms) / 1000, job_id, reason, message)
    logs.warning("inbox_rejected", "A message was set aside.", job=job_id)


def _parse(message: bytes) -> dict[str, Any]:
    if len(message) > MAX_MESSAGE_BYTES:
        limit = MAX_MESSAGE_BYTES >> 20
        raise errors.InputRefused(f"The message is over {limit} MB: put the input in S3 instead.")
    try:
        fields = json.loads(message)
    except (ValueError, RecursionError) as error:
        raise errors.InputRefused(f"The message is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise errors.InputRefused("The message must be a JSON object.")
    fields = {name.replace("-", "_"): value for name, value in fields.items() if value is not None}
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    if not isinstance(fields.get("id", ""), str):
        raise errors.UsageError("'id' must be a string.")
    return fields


def _submit(client: Client, fields: dict[str, Any], default_id: str) -> str:
    job_id = fields.pop("id", default_id)
    address, requests = fields.pop("input", None), fields.pop("requests", None)
    if (address is None) == (requests is None):
        raise errors.UsageError("The message needs either 'input' or 'requests'.")
    if address is not None and not (isinstance(address, str) and address.startswith("s3://")):
        raise errors.UsageError(
            "'input' must be an s3:// address: workers do not read their own disks."
        )
    if requests is not None and not isinstance(requests, list):
        raise errors.UsageError("'requests' must be a list.")
    options = JobOptions.check(**fields)
    return client.submit(
        address or requests or [], id=job_id, options=options, origin={"via": "inbox"}
    )
