"""Counts of records, which add up from a checkpoint to a whole job."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field

from batchmill.jobs.options import UNLESS_NONE
from batchmill.jobs.records import AnswerUsage

_MAX_WARNINGS = 8  # each worker of a large fleet may word one fault in its own way


class Provenance(BaseModel):
    """The model, device and build behind an answer. Answers are reproducible within one."""

    system_fingerprint: str
    model: str
    revision: str
    base: Annotated[str | None, UNLESS_NONE] = None
    base_revision: Annotated[str | None, UNLESS_NONE] = None
    dtype: str
    quantization: str | None
    # Set only by --quantize fp8, the one scheme that has the name of a checkpoint's format.
    quantized_at_load: Annotated[bool | None, UNLESS_NONE] = None
    kv_dtype: Annotated[str | None, UNLESS_NONE] = None
    device: str
    isa: str | None
    backend: str
    fallbacks: list[str]
    tensor_parallel: int
    versions: dict[str, str]
    lines: int = 0
    warnings: list[str] = Field(default_factory=list)  # such as why it was slow; not fingerprinted

    @property
    def quantize(self) -> str | None:
        """What --quantize was. Any other quantization is the checkpoint's own."""
        is_requested = self.quantized_at_load or self.quantization in ("int8", "int4")
        return self.quantization if is_requested else None

    def explain_fallbacks(self) -> list[str]:
        """The warnings, or one made from `fallbacks` if an earlier release dropped them."""
        if self.warnings or not self.fallbacks:
            return self.warnings
        return [f"It ran on the slow reference kernels for {', '.join(self.fallbacks)}."]


class Counts(BaseModel):
    completed: int = 0
    error_counts: Counter[str] = Field(default_factory=Counter)
    finish_reasons: Counter[str] = Field(default_factory=Counter)
    truncated_json: int = 0
    incomplete_reasoning: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    reused: int = 0  # the results that are copies of an earlier job's
    deduplicated: int = 0  # and those that are copies of an identical request's
    copied_prompt_tokens: int = 0  # of both kinds
    copied_completion_tokens: int = 0
    load_seconds: float = 0
    provenance: dict[str, Provenance] = Field(default_factory=dict)  # by fingerprint

    @property
    def failed(self) -> int:
        return self.error_counts.total()

    @property
    def lines(self) -> int:
        return self.completed + self.failed

    def count_failure(self, code: str, lines: int = 1) -> None:
        if lines:
            self.error_counts[code] += lines

    def count_result(self, usage: AnswerUsage, origin: Provenance, wants_json: bool) -> None:
        self.completed += 1
        self.prompt_tokens += usage.prompt_tokens
        self.completion_tokens += usage.completion_tokens
        self.cached_tokens += usage.cached_tokens
        self.reasoning_tokens += usage.reasoning_tokens
        self.incomplete_reasoning += usage.incomplete_reasoning
        for reason in usage.finish_reasons:
            self.finish_reasons[reason] += 1
        if wants_json:
            self.truncated_json += usage.finish_reasons.count("length")
        self._credit(origin, 1)

    def count_copy(self, usage: AnswerUsage, is_reused: bool) -> None:
        """Note that a result, which is counted already, was not computed."""
        self.reused += is_reused
        self.deduplicated += not is_reused
        self.copied_prompt_tokens += usage.prompt_tokens
        self.copied_completion_tokens += usage.completion_tokens

    def add_copies(self, other: "Counts") -> None:
        self.reused += other.reused
        self.deduplicated += other.deduplicated
        self.copied_prompt_tokens += other.copied_prompt_tokens
        self.copied_completion_tokens += other.copied_completion_tokens

    def add(self, other: "Counts") -> None:
        self.add_copies(other)
        self.completed += other.completed
        self.truncated_json += other.truncated_json
        self.prompt_tokens += other.prompt_tokens
        self.completion_tokens += other.completion_tokens
        self.cached_tokens += other.cached_tokens
        self.reasoning_tokens += other.reasoning_tokens
        self.incomplete_reasoning += other.incomplete_reasoning
        self.load_seconds += other.load_seconds
        self.error_counts.update(other.error_counts)
        self.finish_reasons.update(other.finish_reasons)
        for origin in other.provenance.values():
            self._credit(origin, origin.lines)

    def _credit(self, origin: Provenance, lines: int) -> None:
        if origin.system_fingerprint not in self.provenance:
            self.provenance[origin.system_fingerprint] = origin.model_copy(update={"lines": 0})
        entry = self.provenance[origin.system_fingerprint]
        entry.lines += lines
        if origin.warnings != entry.warnings:  # workers with one fingerprint may warn differently
            entry.warnings = distinct_warnings(entry.warnings + origin.warnings)


def distinct_warnings(warnings: Iterable[str]) -> list[str]:
    return sorted(set(warnings))[:_MAX_WARNINGS]
