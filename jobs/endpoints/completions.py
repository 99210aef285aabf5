"""/v1/completions."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.endpoints.generation import Alternatives, GenerationEndpoint, GenerationRequest
from batchmill.jobs.requests.errors import field_refusal, refusal, shown

MAX_CHOICES = 1024  # prompts times `n`


def _is_token_list(prompt: Any) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int}


def as_prompts(given: Any) -> list[str | list[int]]:
    if isinstance(given, str) or _is_token_list(given):
        return [given]
    if given in ([], [[]]):
        raise refusal("must not be empty.")
    if isinstance(given, list) and all(isinstance(p, str) or _is_token_list(p) for p in given):
        return given
    raise refusal(f"should be text, token ids, or a list of either, not {shown(given)}.")


class CompletionRequest(GenerationRequest):
    url = "/v1/completions"
    input_field = "prompt"
    minimal_body = {"prompt": ""}  # noqa: RUF012
    NEUTRAL = {**GenerationRequest.NEUTRAL, "suffix": ("",), "prompt_embeds": ()}  # noqa: RUF012

    prompts: Annotated[list[str | list[int]], PlainValidator(as_prompts)] = Field(alias="prompt")
    echo: bool = False
    logprobs: Annotated[
        Alternatives | None, BeforeValidator(lambda given: None if given is False else given)
    ] = None
    add_special_tokens: bool = True

    @property
    def logprobs_per_token(self) -> int:
        return 0 if self.logprobs is None else 1 + self.logprobs

    @model_validator(mode="after")
    def _few_enough_choices(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            reason = f"asks for more than {MAX_CHOICES} choices; spread the prompts over lines."
            raise field_refusal("prompt", reason)
        if self.labels and len(self.prompts) > 1:
            raise field_refusal("prompt", "should be one prompt, as the line has 'labels'.")
        self._check_labels(echo=self.echo, logprobs=self.logprobs is not None)
        self._check_logprobs(len(self.prompts) * self.n)
        return self


class CompletionEndpoint(GenerationEndpoint):
    schema = CompletionRequest
    id_prefix = "cmpl-"

    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        return [
            TextPart(
                each["finish_reason"], each["text"], scores=each.get("label_probabilities", {})
            )
            for each in answer["choices"]
        ]
