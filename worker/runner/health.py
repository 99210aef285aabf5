"""Notices a model that fails everything, before it has wasted a night on the whole job."""

from collections import Counter

from batchmill.jobs.records import ENGINE_FAULTS, Problem

SAMPLE_LINES = 8


class Health:
    """Of one model in one job.

    Neighbouring lines are alike and may share a fault, so a run of failures only starts a trial:
    the model gets a sample from across the waiting lines, and nothing else, until one succeeds.
    """

    def __init__(self) -> None:
        self.is_proven = False
        self._faults: Counter[str] = Counter()
        self._messages: dict[str, str] = {}

    @property
    def is_on_trial(self) -> bool:
        return not self.is_proven and self._faults.total() >= SAMPLE_LINES

    def note_failure(self, problem: Problem) -> None:
        if problem.code in ENGINE_FAULTS:
            self._faults[problem.code] += 1
            self._messages.setdefault(problem.code, problem.message)

    def diagnosis(self) -> Problem | None:
        """Why to stop the model, once its trial has failed too."""
        count = self._faults.total()
        if self.is_proven or count < 2 * SAMPLE_LINES:
            return None
        code = self._faults.most_common(1)[0][0]
        return Problem(
            "batch_aborted",
            f"The model was stopped after {count} failures and no success, so this line was not "
            f"run. They failed with {code}: {self._messages[code]}",
        )
