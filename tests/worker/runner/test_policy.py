import pytest

from batchmill.jobs.records import Line, Problem
from batchmill.jobs.state.lease import ShardState
from batchmill.worker.errors import ModelError
from batchmill.worker.runner import policy

LINES = [Line._make([None] * len(Line._fields))._replace(number=n) for n in range(1, 21)]
NAN, CRASH = Problem("non_finite_logits", "NaN."), Problem("engine_crashed", "A segfault.")


def verdict(outcome):
    return "wait" if isinstance(outcome, policy.Wait) else outcome.code


@pytest.mark.parametrize(("hand_backs", "pause"), [(0, 10), (1, 20), (4, 160), (5000, 160)])
def test_the_pause_doubles_up_to_four_leases(hand_backs, pause):
    assert policy.hand_back_pause(hand_backs, lease_seconds=40) == pause


@pytest.mark.parametrize(
    ("holders", "has_results", "expected"),
    [
        ({"me", "peer"}, True, "wait"),
        ({"me", "peer"}, False, "model_load_failed"),
        ({"me"}, True, "model_load_failed"),
    ],
)
def test_a_load_error_fails_lines_unless_a_peer_runs_the_model(holders, has_results, expected):
    outcome = policy.judge_load_error(ModelError("Cut short."), "me", holders, lambda: has_results)
    assert verdict(outcome) == expected


@pytest.mark.parametrize(
    ("can_wait", "is_first", "has_results", "expected"),
    [
        (True, True, False, "wait"),
        (True, False, True, "wait"),
        (True, False, False, "model_not_found"),
        (False, True, True, "model_not_found"),
    ],
)
def test_a_forbidden_model_waits_once_for_another_worker(can_wait, is_first, has_results, expected):
    outcome = policy.judge_forbidden_model("m", can_wait, is_first, lambda: has_results)
    assert verdict(outcome) == expected


@pytest.mark.parametrize(
    ("lease", "has_results", "isolated", "halted"),
    [
        ({"attempts": 3}, False, False, False),
        ({"attempts": 4}, False, True, False),
        ({"attempts": 1, "narrowing": True}, False, True, False),
        ({"attempts": 12}, False, True, False),
        ({"attempts": 13}, False, True, True),
        ({"attempts": 13}, True, True, False),
    ],
)
def test_deaths_isolate_a_shard_and_then_halt_its_model(lease, has_results, isolated, halted):
    claimed = ShardState(**lease)
    assert policy.needs_isolation(claimed) == isolated
    assert policy.is_poison_model(claimed, lambda: has_results) == halted


@pytest.mark.parametrize(
    ("suspects", "strikes", "group", "strikes_now", "is_poison"),
    [
        ([], 0, list(range(1, 17)), 0, False),
        ([7, 8, 9], 0, [7], 0, False),
        ([7], 0, [7], 1, False),
        ([7], 1, [7], 2, True),
        ([99], 1, list(range(1, 17)), 0, False),  # that line has its record
    ],
)
def test_suspects_run_alone_until_one_has_killed_two_workers(
    suspects, strikes, group, strikes_now, is_poison
):
    claimed = ShardState(narrowing=True, suspects=suspects, strikes=strikes)
    pending = policy.suspects_first(claimed, LINES)
    assert [line.number for line in policy.next_group(claimed, pending)] == group
    assert policy.strikes(claimed, pending[0]) == strikes_now
    assert policy.is_poison_line(claimed, pending[0]) == is_poison


@pytest.mark.parametrize(
    ("faults", "half_open", "cause"),
    [
        ([NAN] * 7, False, None),
        ([NAN] * 8, True, None),
        ([NAN] * 15, True, None),
        ([CRASH] + [NAN] * 15, True, "non_finite_logits: NaN."),
    ],
)
def test_faults_half_open_the_breaker_and_then_halt_the_model(faults, half_open, cause):
    diagnosis = policy.diagnose(faults)
    assert policy.is_half_open(faults) == half_open
    assert (diagnosis and diagnosis.message.partition("They failed with ")[2]) == cause


@pytest.mark.parametrize(
    ("pending", "positions"), [(0, []), (3, [2, 1, 0]), (80, [79, 69, 59, 49, 39, 29, 19, 9])]
)
def test_probes_come_from_across_the_pending_lines(pending, positions):
    assert list(policy.probe_positions(pending)) == positions
