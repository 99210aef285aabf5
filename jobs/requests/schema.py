"""The bodies of the two endpoints. Defaults are OpenAI's; the extra fields are vLLM's."""

from typing import Annotated, Any, ClassVar, Self

import orjson
from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, model_validator

from batchmill.jobs.requests.errors import (
    INVALID_JSON,
    UNSUPPORTED,
    InvalidRequest,
    explain,
    field_refusal,
    refusal,
    shown,
)
from batchmill.jobs.requests.fields import Integer
from batchmill.jobs.requests.formats import FormatFields
from batchmill.jobs.requests.messages import Message, Name, Tool, ToolChoice

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"

MAX_CHOICES = 1024  # prompts times `n`
MAX_LOGPROBS = 2_000_000  # in one answer, alternatives included
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

Count = Annotated[Integer, Field(ge=0, lt=2**31)]
Alternatives = Annotated[Integer, Field(ge=0, le=20)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _keyed_by_id(bias: Any) -> Any:
    if not isinstance(bias, dict):
        return bias
    for key in map(str, bias):
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise refusal(f"has the key {shown(key)}, which is not a token id.")
    return {int(key): value for key, value in bias.items() if value is not None}


def _is_token_list(prompt: Any) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int}


def _as_prompts(given: Any) -> list[str | list[int]]:
    if isinstance(given, str) or _is_token_list(given):
        return [given]
    if given in ([], [[]]):
        raise refusal("must not be empty.")
    if isinstance(given, list) and all(isinstance(p, str) or _is_token_list(p) for p in given):
        return given
    raise refusal(f"should be text, token ids, or a list of either, not {shown(given)}.")


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(_listed),
]
Bias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_keyed_by_id)]


class _Common(FormatFields):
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
        "prompt_logprobs": (),
        "guided_whitespace_pattern": (),
        "spaces_between_special_tokens": (True,),
        "return_tokens_as_token_ids": (False,),
    }

    model: Annotated[Name, Field(max_length=1024)] | None = None
    n: Annotated[Integer, Field(ge=1, le=128)] = 1
    best_of: Integer | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Stops | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False

    logit_bias: Bias | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    min_p: Share = 0.0
    top_k: Annotated[Integer, Field(ge=-1, lt=2**31)] = 0
    top_p: Share = 1.0
    mirostat_mode: Annotated[Integer, Field(ge=0, le=2)] | None = None
    mirostat: Annotated[Integer, Field(ge=0, le=2)] | None = None  # llama.cpp's name for the mode
    mirostat_tau: Annotated[float, Field(ge=0, le=1000)] = 5.0
    mirostat_eta: Annotated[float, Field(ge=0, le=1000)] = 0.1

    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False

    @property
    def token_limit(self) -> int | None:
        """The most tokens that the request allows a choice, under either name."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def uses_mirostat(self) -> bool:
        return 2 in (self.mirostat_mode, self.mirostat)

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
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

    @classmethod
    def _refusal_of(cls, name: str) -> Exception:
        for url, other in ENDPOINTS.items():
            if other is not cls and name in other.honoured():
                return field_refusal(name, f"is supported only by {url}.", UNSUPPORTED)
        return super()._refusal_of(name)


class ChatRequest(_Common):
    url: ClassVar[str] = CHAT_URL
    NEUTRAL = {  # noqa: RUF012
        **_Common.NEUTRAL,
        "echo": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "include_reasoning": (True,),
        "functions": ([],),
        "function_call": ("none",),
        "audio": (),
        "chat_template": (),
        "moderation": (),
        "web_search_options": (),
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] | None = None
    tool_choice: Annotated[ToolChoice, BeforeValidator(ToolChoice.from_json)] | None = None
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @property
    def tool_mode(self) -> str:
        """`none`, `auto`, `required` or `function`."""
        if not self.tools:
            return "none"
        return self.tool_choice.type if self.tool_choice else "auto"

    @property
    def logprobs_per_token(self) -> int:
        return 1 + self.top_logprobs if self.logprobs else 0

    @model_validator(mode="after")
    def _chat_fields_agree(self) -> Self:
        _check_logprobs(self, self.n)
        if self.top_logprobs and not self.logprobs:
            raise field_refusal("top_logprobs", "needs 'logprobs': true.")
        if self.continue_final_message and self.add_generation_prompt:
            raise field_refusal("continue_final_message", "rules out 'add_generation_prompt'.")
        if choice := self.tool_choice:
            names = [tool["function"]["name"] for tool in self.tools or ()]
            if choice.function and choice.function.name not in names:
                reason = f"names {shown(choice.function.name)}, which is not among the 'tools'."
                raise field_refusal("tool_choice", reason)
            if choice.type == "required" and not names:
                raise field_refusal("tool_choice", "requires a call, but there are no 'tools'.")
        return self


class CompletionRequest(_Common):
    url: ClassVar[str] = COMPLETIONS_URL
    NEUTRAL = {**_Common.NEUTRAL, "suffix": ("",), "prompt_embeds": ()}  # noqa: RUF012

    prompts: Annotated[list[str | list[int]], PlainValidator(_as_prompts)] = Field(alias="prompt")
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
        _check_logprobs(self, len(self.prompts) * self.n)
        return self


Request = ChatRequest | CompletionRequest
ENDPOINTS: dict[str, type[Request]] = {CHAT_URL: ChatRequest, COMPLETIONS_URL: CompletionRequest}


def too_many_logprobs(request: Request, count: int) -> tuple[str, str]:
    """The field to blame, and the rest of a sentence that starts with it."""
    has_alternatives = isinstance(request, ChatRequest) and request.top_logprobs
    return "top_logprobs" if has_alternatives else "logprobs", (
        f"asks for up to {count:,} log-probabilities, {request.logprobs_per_token} for each token "
        f"of each choice, and one line may have {MAX_LOGPROBS:,}. Ask for fewer alternatives or "
        "tokens, or spread the choices over lines."
    )


def _check_logprobs(request: Request, choices: int) -> None:
    """An echoed prompt counts too, once a tokenizer has measured it."""
    count = choices * (request.token_limit or request.min_tokens) * request.logprobs_per_token
    if count > MAX_LOGPROBS:
        raise field_refusal(*too_many_logprobs(request, count))


def parse_request(url: str, body: bytes | dict[str, Any]) -> Request:
    """Check a body against its endpoint's schema. Raises InvalidRequest."""
    try:
        fields = body if isinstance(body, dict) else orjson.loads(body)
        return ENDPOINTS[url].model_validate(fields)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not JSON: {error.msg}.", code=INVALID_JSON) from None
    except ValidationError as error:
        raise explain(error) from None


def wants_json(request: Request) -> bool:
    """Whether the answer is forced to be JSON, and so is useless if it is cut short."""
    if isinstance(request, ChatRequest) and request.tool_mode in ("required", "function"):
        return True
    answer_format = request.answer_format
    return answer_format is not None and answer_format.kind == "json"
