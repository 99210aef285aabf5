"""Tells a job's models apart. Two of them may share a name, and differ in how they are loaded."""

from collections.abc import Sequence

from batchmill.jobs.options import cache_in_words
from batchmill.jobs.state.counts import Counts, Provenance
from batchmill.jobs.state.job import Job, JobModel, JobState


def label(models: Sequence[JobModel], index: int) -> str:
    """A model's name in messages, with its settings if another model of the job has that name."""
    model = models[index]
    if sum(other.name == model.name for other in models) == 1:
        return model.name
    facts = model.base, model.revision, model.quantize, model.dtype, cache_in_words(model.kv_dtype)
    settings = ", ".join(filter(None, facts))
    return f"{model.name} ({settings or 'as stored'})"


def may_have_results(job: Job, state: JobState, counts: Counts, index: int) -> bool:
    """Whether any result has the model's name, revision and settings."""
    return any(_fits(job, state, index, provenance) for provenance in counts.provenance.values())


def has_results(job: Job, state: JobState, counts: Counts, index: int) -> bool:
    """Whether the model has certainly answered a line.

    A model that leaves its dtype to the worker gets no credit for results in a dtype that another
    model of the job asks for: its own default may be the very one that fails.
    """
    with_dtype = [other for other, model in enumerate(job.models) if model.dtype]
    others = [] if job.models[index].dtype else with_dtype
    return any(
        _fits(job, state, index, provenance)
        and not any(_fits(job, state, other, provenance) for other in others)
        for provenance in counts.provenance.values()
    )


def _fits(job: Job, state: JobState, index: int, provenance: Provenance) -> bool:
    model = job.models[index]
    return (
        provenance.model == model.name
        and provenance.revision == state.pins.get(index, model.revision)
        and (model.quantize, model.kv_dtype) == (provenance.quantize, provenance.kv_dtype)
        and model.dtype in (None, provenance.dtype)
    )
