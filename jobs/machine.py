"""The machine options, checked. `run` starts its engine before it imports pydantic."""

import os
from typing import Any, Literal, get_args

from batchmill.jobs.errors import UsageError
from batchmill.jobs.paths import cache_folder

BackendName = Literal["auto", "triton", "cpu", "reference"]

_COUNTS = ("threads", "tensor_parallel", "kv_cache_mb", "max_batch_tokens", "max_sequences")
_SWITCHES = ("graphs", "overlap", "no_fallback")
_NAMES = ("device", "backend", *_COUNTS, *_SWITCHES)
_SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def machine_options(**given: Any) -> dict[str, Any]:
    """The options as a worker's process takes them. None means the default."""
    for name, value in given.items():
        _check(name, value)
    sequences, tokens = given.get("max_sequences"), given.get("max_batch_tokens")
    if sequences and tokens and sequences > tokens:
        raise UsageError(
            f"--max-sequences {sequences} needs --max-batch-tokens of at least that, not "
            f"{tokens}: each sequence takes a token of every step."
        )
    return {
        "device": "auto",
        "backend": "auto",
        **dict.fromkeys(_COUNTS),
        "tensor_parallel": 1,
        "no_fallback": False,
        "kernel_cache": str(cache_folder() / "triton"),
        **_from_environment(),
        **{name: value for name, value in given.items() if value is not None},
    }


def _check(name: str, value: object) -> None:
    if name not in _NAMES:
        raise UsageError(
            f"There is no machine option {name!r}. They are: {', '.join(_NAMES)}. "
            "The model and its settings belong in JobOptions."
        )
    if name == "device":
        kind, _, index = str(value).partition(":")
        is_card = isinstance(value, str) and kind == "cuda" and index.isdigit()
        is_right, rule = is_card or value in ("auto", "cpu", "cuda"), "auto, cpu, cuda or cuda:N"
    elif name == "backend":
        is_right, rule = value in get_args(BackendName), "auto, triton, cpu or reference"
    elif name in _COUNTS:
        is_right, rule = type(value) is int and value > 0, "a positive integer"
    else:
        is_right, rule = isinstance(value, bool), "True or False"
    if value is not None and not is_right:
        raise UsageError(f"--{name.replace('_', '-')} must be {rule}, not {value!r}.")


def _from_environment() -> dict[str, object]:
    settings: dict[str, object] = {}
    for name in ("graphs", "overlap"):
        if text := os.environ.get(variable := f"BATCHMILL_{name.upper()}"):
            if text.lower() not in _SWITCH_WORDS:
                raise UsageError(f"{variable} must be 1 or 0, not {text!r}.")
            settings[name] = _SWITCH_WORDS[text.lower()]
    if text := os.environ.get("BATCHMILL_HANG_SECONDS"):
        if not text.replace(".", "", 1).isdecimal() or not float(text):
            raise UsageError(f"BATCHMILL_HANG_SECONDS must be a positive number, not {text!r}.")
        settings["hang_seconds"] = float(text)
    return settings
