import pytest
from pydantic import ValidationError

from batchmill.jobs import JobOptions
from batchmill.jobs.errors import StoreUnavailable
from batchmill.jobs.state.lease import LeaseLost, read_lease
from testkit.fleet import prompts
from testkit.handwork import answer, answer_all, claim


@pytest.fixture
def job(client):
    return client.submit(prompts(6), options=JobOptions(shard_size=6))


def texts(client, job):
    return sorted(it["response"]["body"]["choices"][0]["text"] for it in client.results(job))


def test_a_held_shard_cannot_be_claimed(client, job):
    assert claim(client, job)
    assert claim(client, job) is None


def test_only_its_transitions_change_a_lease(client, job):
    lease = claim(client, job)
    for state in (lease.state, read_lease(client.store, lease.job, 0)[0]):
        for name in ("attempts", "a_misspelt_field"):
            with pytest.raises(ValidationError, match="frozen"):
                setattr(state, name, 9)
    lease.state.suspects.append(1)
    lease.write()
    assert read_lease(client.store, lease.job, 0)[0].suspects == []


def test_a_claim_keeps_the_fields_of_a_later_release(client, job):
    key = claim(client, job).job.lease_key(0)
    client.store.put(key, b'{"format": 1, "later": [1]}')
    claim(client, job).write()
    assert b'"later":[1]' in client.store.get(key).data


def test_a_replaced_holder_is_fenced_out(client, job):
    late = claim(client, job, seconds=0)
    lines = late.unrecorded_lines()
    answer(late, lines[:2], "early")
    heir = claim(client, job)
    assert heir.unrecorded_lines() == lines[2:]

    with pytest.raises(LeaseLost):
        answer(late, lines[2:], "late")
    answer(heir, lines[2:], "heir")
    assert texts(client, answer_all(client, job)) == ["early"] * 2 + ["heir"] * 4


def test_a_write_that_landed_though_it_seemed_to_fail_loses_nothing(client, job, monkeypatch):
    lease, swap = claim(client, job), client.store.swap
    lines = lease.unrecorded_lines()

    def land_and_fail(*arguments):
        swap(*arguments)
        raise StoreUnavailable("no reply")

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(client.store, "swap", land_and_fail)
        answer(lease, lines[:3], "first")
    answer(lease, lines[3:], "second")
    assert texts(client, answer_all(client, job)) == ["first"] * 3 + ["second"] * 3


def test_only_consecutive_attempts_without_a_checkpoint_count(client, job):
    assert [claim(client, job, seconds=0).state.attempts for _ in range(2)] == [1, 2]
    for reason in ("an outage", None, "too small"):
        lease = claim(client, job)
        assert lease.state.attempts == 3
        lease.release(reason, pause=0)
        lease.write()
    lease = claim(client, job, seconds=0)
    answer(lease, lease.unrecorded_lines()[:1])
    assert claim(client, job).state.attempts == 1


def test_a_shard_handed_back_with_a_reason_rests(client, job):
    lease = claim(client, job)
    lease.release("The hub is down.", pause=60)
    lease.write()
    assert claim(client, job) is None
    assert client.status(job).waiting_reason.endswith("The hub is down.")
