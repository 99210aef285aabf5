"""The sampling settings that a model's makers recommend in its generation_config.json."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from batchmill.jobs.endpoints.completions import CompletionRequest
from batchmill.jobs.endpoints.generation import MODEL_DEFAULTS, GenerationRequest
from batchmill.jobs.requests.errors import explain
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.fields import Fields

RequestT = TypeVar("RequestT", bound=GenerationRequest)


class SamplingDefaults:
    def __init__(self, folder: Path) -> None:
        config = Fields.read(folder / "generation_config.json").values
        given = {name: config[name] for name in MODEL_DEFAULTS if config.get(name) is not None}
        if config.get("do_sample") is False:
            given["temperature"] = 0
        self._values: dict[str, Any] = {}  # those that differ from OpenAI's
        self._faults: dict[str, str] = {}  # a bad value fails only the lines that would take it
        for name, value in given.items():
            try:
                checked = getattr(
                    CompletionRequest.model_validate({"prompt": "", name: value}), name
                )
            except ValidationError as error:
                self._faults[name] = str(explain(error))
                continue
            if max(checked, 0) != CompletionRequest.model_fields[name].default:
                self._values[name] = checked
        listed = ", ".join(f"{name} {value:g}" for name, value in self._values.items())
        self._notice = (
            f"Its own sampling defaults ({listed}) went unused, in favour of OpenAI's. "
            "Pass --sampling-defaults model to use them."
        )

    def notice(self, request: GenerationRequest) -> str | None:
        """A sentence if these defaults would change the answer, and the request has not chosen."""
        if request.sampling_defaults or not self._values or request.token_limit == 0:
            return None
        unused = self._values.keys() - request.model_fields_set
        if request.temperature == 0:  # no filter changes the likeliest token
            unused &= {"repetition_penalty"}
        return self._notice if unused else None

    def applied_to(self, request: RequestT) -> RequestT:
        """The request with its gaps filled, if it asks for that. Raises RequestFailed."""
        if request.sampling_defaults != "model":
            return request
        stated = request.model_fields_set
        for name, fault in self._faults.items():
            if name not in stated:
                reason = f"In the model's generation_config.json, {fault} State '{name}' yourself."
                raise RequestFailed("invalid_request", reason, name)
        gaps = {name: value for name, value in self._values.items() if name not in stated}
        return request.model_copy(update=gaps)
