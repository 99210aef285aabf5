"""What chat and completions share. Defaults are OpenAI's; the extra fields are vLLM's."""

import re
from abc import abstractmethod
from typing import Annotated, Any, Self

import orjson
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from batchmill.jobs.endpoints.base import Endpoint, Request
from batchmill.jobs.options import SamplingSource
from batchmill.jobs.records import RESPONSE_FIELD, AnswerUsage
from batchmill.jobs.requests.errors import UNSUPPORTED, field_refusal, refusal, shown
from batchmill.jobs.requests.fields import Integer
from batchmill.jobs.requests.formats import FormatFields
from batchmill.jobs.requests.labels import checked_labels

MAX_ANSWER_TOKENS = 1 << 24  # a record is written and read whole, so it must fit in memory
MAX_LOGPROBS = 2_000_000  # in one answer, alternatives included
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
# The fields that `"sampling_defaults": "model"` takes from generation_config.json.
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

Count = Annotated[Integer, Field(ge=0, lt=2**31)]
Alternatives = Annotated[Integer, Field(ge=0, le=20)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopK = Annotated[Integer, Field(ge=-1, lt=2**31)]
Seed = Annotated[Integer, Field(ge=-(2**63), lt=2**64)]

# A quote within a text is escaped, so this matches only the body's own fields.
_COUNTED_FIELDS = re.compile(
    rb'"(model|system_fingerprint|finish_reason|incomplete_reasoning)":("(?:[^"\\]|\\.)*"|true)'
    rb'|"(usage)":(\{(?:[^{}]|\{[^{}]*\})*\})'
)


def _keyed_by_id(bias: Any) -> Any:
    if not isinstance(bias, dict):
        return bias
    for key in map(str, bias):
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise refusal(f"has the key {shown(key)}, which is not a token id.")
    return {int(key): value for key, value in bias.items() if value is not None}


def _as_labels(given: Any) -> list[str]:
    try:
        return checked_labels(given)
    except ValueError as error:
        raise refusal(f"{error}.") from None


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
Bias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_keyed_by_id)]


class GenerationRequest(Request, FormatFields):
    HARMLESS = frozenset(
        {"user", "metadata", "store", "stream_options", "service_tier", "safety_identifier"}
        | {"prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"stream", "request_id", "priority", "cache_salt", "guided_decoding_backend"}
    )
    NEUTRAL = {  # noqa: RUF012
        "use_beam_search": (False,),
        "early_stopping": (False,),
        "length_penalty": (1,),
        "typical_p": (1,),
        "top_a": (0,),
        "tfs": (1,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "safe_prompt": (False,),
        "guided_whitespace_pattern": (),
        "spaces_between_special_tokens": (True,),
        "return_tokens_as_token_ids": (False,),
    }

    n: Annotated[Integer, Field(ge=1, le=128)] = 1
    best_of: Integer | None = None
    random_seed: Seed | None = None  # Mistral's name for the seed
    seed: Seed | None = None

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Stops | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False

    sampling_defaults: SamplingSource | None = None
    logit_bias: Bias | None = None
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    temperature: Temperature = 1.0
    min_p: Probability = 0.0
    top_k: TopK = 0
    top_p: Probability = 1.0
    mirostat_mode: Annotated[Integer, Field(ge=0, le=2)] | None = None
    mirostat: Annotated[Integer, Field(ge=0, le=2)] | None = None  # llama.cpp's name for the mode
    mirostat_tau: Annotated[float, Field(ge=0, le=1000)] = 5.0
    mirostat_eta: Annotated[float, Field(ge=0, le=1000)] = 0.1

    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None
    add_special_tokens: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    prompt_logprobs: Alternatives | None = None
    labels: Annotated[list[str], PlainValidator(_as_labels)] | None = None

    @property
    def token_limit(self) -> int | None:
        """The most tokens that the request allows a choice, under either name."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def uses_job_seed(self) -> bool:
        draws_tokens = self.temperature > 0 and self.token_limit != 0 and not self.labels
        return draws_tokens and self.seed is None

    @property
    def uses_mirostat(self) -> bool:
        return 2 in (self.mirostat_mode, self.mirostat)

    @property
    def wants_json(self) -> bool:
        answer_format = self.answer_format
        return answer_format is not None and answer_format.kind == "json"

    @property
    @abstractmethod
    def logprobs_per_token(self) -> int: ...

    @property
    def logprobs_field(self) -> str:
        """The field to blame for too many log-probabilities."""
        return "logprobs"

    def too_many_logprobs(self, count: int) -> str:
        """The rest of a sentence that starts with `logprobs_field`."""
        return (
            f"asks for up to {count:,} log-probabilities, {self.logprobs_per_token} for each token "
            f"of each choice, and one line may have {MAX_LOGPROBS:,}. Ask for fewer alternatives "
            "or tokens, or spread the choices over lines."
        )

    def too_many_prompt_logprobs(self, count: int) -> str:
        return (
            f"brings this line to {count:,} log-probabilities, and it may have {MAX_LOGPROBS:,}. "
            "Each choice counts its prompt: ask for fewer alternatives or choices."
        )

    def _check_labels(self, **conflicts: object) -> None:
        """Labels are scored and nothing is generated, so these fields could not be honoured."""
        if self.labels is None:
            return
        shared = ("logit_bias", "min_tokens", "ignore_eos", "return_token_ids")
        conflicts |= {name: getattr(self, name) for name in shared}
        conflicts |= {"n": self.n > 1, "prompt_logprobs": self.prompt_logprobs is not None}
        if answer := self.answer_format:
            conflicts[answer.param] = True
        if field := next((name for name, is_set in conflicts.items() if is_set), None):
            reason = "does not go with 'labels', which are scored in place of an answer; keep one."
            raise field_refusal(field, reason)

    def _check_logprobs(self, choices: int) -> None:
        """The worker checks again, with the length of any echoed prompt."""
        count = choices * (self.token_limit or self.min_tokens) * self.logprobs_per_token
        if count > MAX_LOGPROBS:
            raise field_refusal(self.logprobs_field, self.too_many_logprobs(count))

    @model_validator(mode="before")
    @classmethod
    def _take_random_seed(cls, given: Any) -> Any:
        if isinstance(given, dict) and "random_seed" in given and given.get("seed") is None:
            return given | {"seed": given["random_seed"]}
        return given

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.random_seed not in (None, self.seed):
            raise field_refusal("random_seed", "differs from 'seed'; keep one.")
        if self.best_of not in (None, 1, self.n):
            raise field_refusal("best_of", "is supported only when it equals 'n'.", UNSUPPORTED)
        if self.truncate_prompt_tokens == 0:
            raise field_refusal("truncate_prompt_tokens", "should be at least 1, or -1 to fit.")
        if self.min_tokens and self.token_limit is not None and self.min_tokens > self.token_limit:
            raise field_refusal("min_tokens", f"is above the limit of {self.token_limit} tokens.")
        if 1 in (self.mirostat_mode, self.mirostat):
            field = "mirostat" if self.mirostat == 1 else "mirostat_mode"
            raise field_refusal(field, "should be 0 or 2: version 1 is not supported.", UNSUPPORTED)
        if self.mirostat_mode is None and self.mirostat is None:
            for field in ("mirostat_tau", "mirostat_eta"):
                if field in self.model_fields_set and getattr(self, field):
                    raise field_refusal(field, "has no effect without 'mirostat_mode': 2.")
        return self


class GenerationEndpoint(Endpoint):
    """An endpoint whose answers have `choices`."""

    def count(self, answer: dict[str, Any]) -> AnswerUsage:
        usage = answer["usage"]
        return AnswerUsage(
            usage["prompt_tokens"],
            usage["completion_tokens"],
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            [choice["finish_reason"] for choice in answer["choices"]],
            (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0),
            sum(choice.get("incomplete_reasoning", False) for choice in answer["choices"]),
        )

    def sort_value(self, body: dict[str, Any]) -> Any:
        return [body.get("tools"), body.get("messages"), body.get("prompt")]

    def outline(self, record: bytes) -> dict[str, Any]:
        """Log-probabilities can make a record too large to parse, so its text is searched."""
        answer: dict[str, Any] = {"choices": []}
        incomplete = 0
        for found in _COUNTED_FIELDS.finditer(record, record.index(RESPONSE_FIELD)):
            name, value = (found[1] or found[3]).decode(), orjson.loads(found[2] or found[4])
            if name == "finish_reason":
                answer["choices"].append({name: value})
            elif name == "incomplete_reasoning":
                incomplete += 1
            else:
                answer[name] = value
        for choice in answer["choices"][:incomplete]:  # only their number is read
            choice["incomplete_reasoning"] = True
        return answer
