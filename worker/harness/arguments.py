"""`--model_args`, and a task's `generation_kwargs`. Names and defaults are those of `hf`."""

import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from batchmill.jobs.cli import flags
from batchmill.jobs.errors import UsageError, validated
from batchmill.jobs.options import Dtype, KvDtype, ModelName, Quantization
from batchmill.worker.engine.request import SamplingParams
from batchmill.worker.engine.settings import MachineOptions


class _Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def check(cls, flag: str, values: dict[str, Any]) -> Self:
        return validated(cls, values, lambda name, why: UsageError(f"{flag}: {name}: {why}."))


class ModelArguments(_Arguments):
    pretrained: ModelName
    base: ModelName | None = None
    revision: str | None = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None
    quantize: Quantization | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None
    add_bos_token: bool | None = None
    prefix_token_id: int | None = None
    enable_thinking: bool | None = None
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    think_end_token: str | None = None
    seed: int = 0
    date: datetime.date = Field(default_factory=datetime.date.today)

    device: str = "auto"
    backend: Literal["auto", "triton", "cpu", "reference"] = "auto"
    threads: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    kv_cache_mb: PositiveInt | None = None
    max_batch_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    no_fallback: bool = False

    # Scripts written for other model types pass these, and they change nothing here.
    batch_size: Any = None
    max_batch_size: Any = None
    trust_remote_code: Any = None

    def machine(self) -> MachineOptions:
        given = self.model_dump(include=set(MachineOptions.__dataclass_fields__))
        return MachineOptions(**flags.machine(**given))


class GenerationArguments(_Arguments):
    until: list[str]
    max_gen_toks: Annotated[int, Field(ge=0)]
    min_new_tokens: Annotated[int, Field(ge=0)] = 0
    do_sample: bool
    temperature: Annotated[float, Field(ge=0)] = 0
    top_k: Annotated[int, Field(ge=-1)] = 50
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    num_beams: Literal[1] = 1

    def sampling(self, seed: int) -> SamplingParams:
        return SamplingParams(
            repetition_penalty=self.repetition_penalty,
            temperature=self.temperature if self.do_sample else 0,
            min_p=self.min_p,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            seed=seed,
        )


# What transformers takes from a model's generation_config.json, unless the task says otherwise.
MODEL_DEFAULTS = ("top_k", "top_p", "min_p", "repetition_penalty")
