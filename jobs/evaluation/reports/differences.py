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


def weights(it: Provenance) -> str:
    facts = [it.revision.rpartition(":")[2][:12], it.dtype, it.quantization]
    return f"{it.model} ({', '.join(filter(None, facts))})"


def hardware(it: Provenance) -> str:
    count = f"{it.tensor_parallel} x " if it.tensor_parallel > 1 else ""
    return f"{count}{it.device}" + (f" ({it.isa})" if it.isa else "")


def backend(it: Provenance) -> str:
    facts = [f"{name} {version}" for name, version in sorted(it.versions.items())]
    facts += [f"reference {kernel}" for kernel in it.fallbacks]
    return it.backend + (f" ({', '.join(facts)})" if facts else "")
