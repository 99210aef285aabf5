"""What differs between two sides of a comparison, and so might explain a change."""

from collections.abc import Callable

from batchmill.jobs.evaluation.reports.report import ModelVersion, RunReport
from batchmill.jobs.state.counts import Provenance


def differences(
    before: RunReport, before_model: str, after: RunReport, after_model: str, task: str
) -> dict[str, str]:
    old, new = before.tasks[task], after.tasks[task]
    flags = {}
    if old.data_digest != new.data_digest and old.data_sha256 != new.data_sha256:
        flags["data"] = f"The data changed ({old.items:,} items, now {new.items:,})."
    elif old.items != new.items:
        flags["data"] = f"The number of items changed from {old.items:,} to {new.items:,}."
    if old.prompt_digest != new.prompt_digest:
        flags["prompt"] = "The prompt changed: its template, instructions or examples."
    if old.settings_digest != new.settings_digest:
        flags["settings"] = "The seed, the date, or the settings of generation or scoring changed."

    models = before.models[before_model], after.models[after_model]
    aspects = [("model", "model", weights), ("hardware", "hardware", hardware)]
    for flag, noun, describe in [*aspects, ("backend", "back end", backend)]:
        was, now = (described(model, describe) for model in models)
        if was and now and was != now:
            flags[flag] = f"The {noun} changed from {was} to {now}."
    return flags


def described(model: ModelVersion, describe: Callable[[Provenance], str]) -> str:
    return " and ".join(sorted(set(map(describe, model.provenance))))


def weights(origin: Provenance) -> str:
    facts = [origin.revision.rpartition(":")[2][:12], origin.dtype, origin.quantization]
    return f"{origin.model} ({', '.join(filter(None, facts))})"


def hardware(origin: Provenance) -> str:
    count = f"{origin.tensor_parallel} x " if origin.tensor_parallel > 1 else ""
    return f"{count}{origin.device}" + (f" ({origin.isa})" if origin.isa else "")


def backend(origin: Provenance) -> str:
    facts = [f"{name} {version}" for name, version in sorted(origin.versions.items())]
    facts += [f"reference {kernel}" for kernel in origin.fallbacks]
    return origin.backend + (f" ({', '.join(facts)})" if facts else "")
