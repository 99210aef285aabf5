import ast
from pathlib import Path

import pytest

from batchmill.jobs import JobNotFound, JobOptions
from batchmill.jobs.records import Problem
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store.claim import TimedClaim
from testkit.fleet import prompts

ROOT = Path(__file__).parents[3]


def touches_the_state(node):
    """Whether the node names the state's key, builds a JobState, or calls one of its methods."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).partition(".")[0] == "JobState"
    if isinstance(node, ast.Attribute):
        return node.attr == "state_key"
    return isinstance(node, ast.Constant) and node.value == "state.json"


def test_only_transitions_reaches_the_stored_state():
    sources = [*ROOT.glob("jobs/**/*.py"), *ROOT.glob("worker/**/*.py")]
    found = {
        str(path.relative_to(ROOT))
        for path in sources
        if any(map(touches_the_state, ast.walk(ast.parse(path.read_text()))))
    }
    assert found == {"jobs/state/transitions.py", "jobs/state/job.py"}  # the second names the key


@pytest.fixture
def job(client):
    return catalog.load(client.store, client.submit(prompts(2), options=JobOptions()))


def claim_assembly(client, job, claim):
    progress = ProgressReader(client.store, job).snapshot()
    return transitions.claim_assembly(client.store, progress, claim, force=False)


def test_a_job_with_lines_to_run_is_not_finalized(client, job):
    state, _ = claim_assembly(client, job, TimedClaim(30))
    assert (state.assembler, transitions.status_of(state, False)) == (None, "in_progress")


def test_a_fixed_outcome_survives_a_cancellation_and_a_takeover(client, job):
    store, first, second = client.store, TimedClaim(30), TimedClaim(30)
    transitions.halt_model(store, job, 0, Problem("model_not_found", "There is none."))
    fixed, is_takeover = claim_assembly(client, job, first)
    assert not is_takeover
    assert transitions.status_of(transitions.cancel(store, job), False) == "finalizing"
    assert claim_assembly(client, job, second)[0].assembler == first.holder

    transitions.extend_assembly(store, job, first, 0)
    state, is_takeover = claim_assembly(client, job, second)
    assert (state.assembler, state.ending, is_takeover) == (second.holder, fixed.ending, True)
    assert transitions.status_of(state, True) == "failed"


def test_no_transition_brings_a_deleted_job_back(client, job):
    client.delete(job.id)
    with pytest.raises(JobNotFound):
        transitions.mark_started(client.store, job)
    assert not transitions.has_state(client.store, job)
