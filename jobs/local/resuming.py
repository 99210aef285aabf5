"""Whether a job that `run` finds in its folder is the one that the command describes.

It is if it has the same requests, and the engine would give the same answers. So how an option is
spelled does not matter, and nor do the options that change no answer.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from batchmill.jobs.inputs import InputFile
from batchmill.jobs.options import JobOptions
from batchmill.jobs.state.counts import Provenance
from batchmill.jobs.state.job import ADAPTER_FILE, Job, JobModel
from batchmill.jobs.state.pins import Pin
from batchmill.jobs.store import Store
from batchmill.jobs.submit.intake import cells_in_paths, hashed, stage

INPUT_DIGEST = "input_digest"  # in a job's origin
_WITHOUT_EFFECT = {"reuse", "shard_size", "queue", "priority", "expires_in", "metadata"}
_COMPARED_BY_MEANING = {"model", "base", "dtype", "date"}
_MACHINE_OPTIONS = ("device", "backend", "tensor_parallel")
_ENVIRONMENT = ("revision", "dtype", "quantization", "kv_dtype", *_MACHINE_OPTIONS)
_DEVICES = ("auto", "cpu", "cuda", *(f"cuda:{n}" for n in range(16)))
_BACKENDS = ("auto", "triton", "cpu", "reference")

Ask = Callable[[Mapping[str, Any]], Any]  # as `LocalRunner.ask`


class Command:
    """What one `run` asks for. `job` is its input, staged in the store but not committed."""

    def __init__(
        self,
        store: Store,
        job_id: str,
        files: Sequence[InputFile],
        options: JobOptions,
        machine: Mapping[str, Any],
    ) -> None:
        self.is_unsure = False  # a model did not load, so an earlier job may be this one after all
        # A job does not store its input's format, so that counts as part of the input.
        self._input = hashlib.sha256((options.input_format or "").encode())
        self._machine = [machine.get(name) for name in _MACHINE_OPTIONS]
        files = [hashed(file, self._input.update) for file in files]
        self.job = stage(store, job_id, files, options, {})
        self._input.update(cells_in_paths(files, self.job))
        self.job.origin[INPUT_DIGEST] = self._input.hexdigest()
        places = [model.location for model in self.job.models]
        places += filter(None, map(_base_of, self.job.models))
        self._model_files = [_files_of(place) for place in places]
        nested = [_files_of(folder) for place in places for folder in _subfolders_of(place)]
        self.job.digest = _digest(self.job.digest, self._machine, [self._model_files, nested])

    def repeats(self, earlier: Job) -> bool:
        """Whether the very same command made that job, and no model's file was touched since."""
        return earlier.digest == self.job.digest and _choices(earlier) == _choices(self.job)

    def has_requests_of(self, earlier: Job) -> bool:
        ours = self.job
        is_undated = ours.options.date is None and earlier.options.date is None
        # Without --model, a line that names no model fails, and one that names it changes nothing.
        names_alike = (ours.options.model is None) == (earlier.options.model is None)
        return (
            _choices(earlier) == _choices(ours)
            and (is_undated or earlier.date == ours.date)
            and (names_alike or earlier.settled.error_counts == ours.settled.error_counts)
            and self._has_input_of(earlier)
        )

    def answers_like(self, earlier: Job, origins: Sequence[Provenance], ask: Ask) -> bool:
        """Whether the models load as they did then. Only the engine knows what `auto` means."""
        pairs = list(zip(earlier.models, self.job.models, strict=True))
        if len(origins) < len(pairs) and any(then.dtype != now.dtype for then, now in pairs):
            return False  # a model that has not answered yet would keep its earlier dtype
        return all(
            any(self._loads_as(used, now, ask) for then, now in pairs if then.name == used.model)
            for used in origins
        )

    def _loads_as(self, origin: Provenance, model: JobModel, ask: Ask) -> bool:
        # A job keeps the commit that it has pinned, but a folder has only its present contents.
        pin = Pin.parse(origin.revision)
        revision = str(pin._replace(revision="") if _files_of(model.location) else pin)
        question = {"name": model.location, "quantize": model.quantize, "dtype": model.dtype}
        found = ask(
            question | {"revision": revision, "base": model.base, "kv_dtype": model.kv_dtype}
        )
        self.is_unsure |= found is None
        return bool(found) and all(found[key] == getattr(origin, key) for key in _ENVIRONMENT)

    def _has_input_of(self, earlier: Job) -> bool:
        if INPUT_DIGEST in earlier.origin:
            return earlier.origin[INPUT_DIGEST] == self.job.origin[INPUT_DIGEST]
        return earlier.digest in self._digests_of_first_release(earlier)

    def _digests_of_first_release(self, earlier: Job) -> Iterator[str]:
        """That release hashed the input and the flags together, so each spelling is tried."""
        fields = {"name", "location", "quantize", "dtype"}
        models = [model.model_dump(include=fields, exclude_none=True) for model in earlier.models]
        files = [[file[:3] for file in folder] for folder in self._model_files]
        for omitted in ({"aliases"}, {"aliases", "date"}):  # a retry has a date that was not given
            options = earlier.options.model_dump(
                mode="json", exclude=omitted, exclude_defaults=True
            )
            submission = self._input.copy()
            submission.update(json.dumps([options, models], sort_keys=True).encode())
            for device, backend in product(_DEVICES, _BACKENDS):
                machine = [device, backend, self._machine[-1]]
                yield _digest(submission.hexdigest(), machine, files)


def _digest(submission: str, machine: Sequence[object], model_files: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps([submission, machine, model_files]).encode()).hexdigest()


def _choices(job: Job) -> list[object]:
    """The options that decide answers. The order within a value, such as a schema, counts."""
    options = job.options.model_dump(mode="json", exclude=_WITHOUT_EFFECT | _COMPARED_BY_MEANING)
    options["set"] = sorted(options["set"].items())
    return [json.dumps(options), [(model.location, model.base) for model in job.models]]


def _base_of(model: JobModel) -> str | None:
    """The base as far as it can be known without a worker: the job's, or a local adapter's."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        config = Path(model.location, ADAPTER_FILE)
        return model.base or str(json.loads(config.read_bytes())["base_model_name_or_path"])
    return None


def _subfolders_of(model: str) -> list[str]:
    """Those whose files count in a revision: modules such as `1_Pooling`, and chat templates."""
    with suppress(OSError, ValueError):
        patterns = "[0-9]*_*/", "additional_chat_templates/"
        return sorted(str(path) for pattern in patterns for path in Path(model).glob(pattern))
    return []


def _files_of(model: str) -> list[tuple[str, int, int, int]]:
    """Each file's name, size and times, if the model is a folder. A copy may keep its mtime."""
    with suppress(OSError, ValueError), os.scandir(model) as entries:
        files = [file for file in entries if file.is_file() and not file.name.endswith(".jsonl")]
        facts = {file.name: file.stat() for file in files}
        return sorted(
            (name, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for name, it in facts.items()
        )
    return []
