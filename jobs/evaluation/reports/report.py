"""What is stored about a run. report.json is a `RunReport`."""

import re
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel

from batchmill.jobs.evaluation.reports.statistics import Score
from batchmill.jobs.evaluation.suites.models import Checkpoint
from batchmill.jobs.evaluation.suites.plan import TaskVersion
from batchmill.jobs.options import UNLESS_NONE
from batchmill.jobs.state.catalog import newest_first
from batchmill.jobs.state.counts import Provenance
from batchmill.jobs.store.versioned import Document

Verdict = Literal["pass", "inconclusive", "regressed"]
VERDICTS: tuple[Verdict, ...] = ("pass", "inconclusive", "regressed")  # the worst comes last


class RunSummary(Document):
    """A run's entry in the index."""

    id: str
    suite: str
    status: Literal["running", "completed", "failed"] = "running"
    verdict: Verdict | None = None
    created_at: float
    finished_at: float | None = None
    job: str | None = None  # None if it ran on one machine, outside the store
    schedule: str | None = None
    models: list[str]
    tasks: list[str]
    checkpoint: Annotated[Checkpoint | None, UNLESS_NONE] = None

    @property
    def outcome(self) -> str:
        """The verdict, unless there is none yet, or it is inconclusive because the run failed."""
        has_failed = (self.status, self.verdict) == ("failed", "inconclusive")
        return self.status if self.verdict is None or has_failed else self.verdict

    @property
    def cursor(self) -> str:
        return f"{newest_first(self.created_at)}-{self.id}"


class Failure(BaseModel):
    count: int
    message: str  # of the first


class Result(BaseModel):
    """One model on one task."""

    model: str
    task: str
    items: int
    failed: int  # requests; they count as wrong answers, and are left out of a loss
    failures: dict[str, Failure]  # by code
    truncated: int  # items with an answer that max_tokens cut short
    scores: dict[str, Score | None]  # by metric
    earlier_name: Annotated[str | None, UNLESS_NONE] = None  # the model's, in its baseline's run

    def score(self, metric: str) -> Score | None:
        """The first release stored a score of 0 for a model that answered nothing."""
        return self.scores.get(metric) if self.is_answered else None

    @property
    def is_answered(self) -> bool:
        return self.failed < self.items


class ModelVersion(BaseModel):
    model: str
    quantize: str | None
    kv_dtype: Annotated[str | None, UNLESS_NONE] = None
    provenance: list[Provenance]  # its revision, and the hardware and back end that ran it


class Flip(BaseModel):
    """An item that one side got right and the other wrong, or whose loss moved."""

    key: str
    worse: bool
    prompt: str
    expected: str
    before: str
    after: str


class MetricChange(BaseModel):
    before: float  # over the paired items
    after: float
    change: Score  # in points for a share, and as a fraction for a loss
    p_value: float
    worse: int  # items
    better: int
    verdict: Verdict


class Comparison(BaseModel):
    """A result against its baseline."""

    model: str
    task: str
    baseline_run: str
    baseline_model: str
    threshold: float
    paired: int  # the items that both sides answered
    unpaired: int  # this side's other items
    flags: dict[str, str]  # what differs: data, prompt, settings, hardware, backend, model, judge
    metrics: dict[str, MetricChange]
    flipped: int
    flips: list[Flip]  # the first of them, those that got worse first
    verdict: Verdict
    reason: str | None


class PastRun(BaseModel):
    id: str
    created_at: float
    results: list[Result]
    digests: dict[str, tuple[str, str, str]]  # by task
    checkpoint: Annotated[Checkpoint | None, UNLESS_NONE] = None

    @cached_property
    def by_model(self) -> dict[str, dict[str, Result]]:
        """The results by model, and then by task."""
        table: dict[str, dict[str, Result]] = {}
        for result in self.results:
            table.setdefault(result.model, {})[result.task] = result
        return table


class Judged(Document):
    """A verdict, with its reasons. `compare --json` prints one."""

    verdict: Verdict
    reasons: list[str]
    comparisons: list[Comparison]

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


class RunReport(Judged):
    id: str
    suite: str
    status: Literal["completed", "failed"]
    created_at: float
    finished_at: float
    job: str | None
    schedule: str | None
    seed: int
    date: str
    baseline: str  # in words
    thresholds: dict[str, float]  # by task
    max_failed: float
    models: dict[str, ModelVersion]
    tasks: dict[str, TaskVersion]
    results: list[Result]
    history: list[PastRun]  # the runs before this one that its charts show, oldest first
    checkpoint: Annotated[Checkpoint | None, UNLESS_NONE] = None
    later: Annotated[list[PastRun] | None, UNLESS_NONE] = None  # steps that were scored sooner
    judges: Annotated[dict[str, ModelVersion] | None, UNLESS_NONE] = None  # by task

    @property
    def outcome(self) -> str:
        return self.summary().outcome

    @property
    def named_baseline(self) -> str | None:
        """The run that its suite named. Only the words of `baseline` have ever recorded that."""
        named = re.match(r"the run (\S+)", self.baseline)
        return named[1] if named else None

    def as_past(self) -> PastRun:
        digests = {name: task.digests for name, task in self.tasks.items()}
        return PastRun(
            id=self.id,
            created_at=self.created_at,
            results=self.results,
            digests=digests,
            checkpoint=self.checkpoint,
        )

    def summary(self) -> RunSummary:
        facts = self.model_dump(include=set(RunSummary.model_fields) - {"models", "tasks"})
        return RunSummary(**facts, models=list(self.models), tasks=list(self.tasks))
