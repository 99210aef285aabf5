"""What an engine is started with, and what it answers: its environment, or a refusal."""

from dataclasses import dataclass, field

from batchmill.worker.errors import UnusableMachine


@dataclass(frozen=True, slots=True)
class MachineOptions:
    """The machine options. None lets the engine choose."""

    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    tensor_parallel: int = 1
    kv_cache_mb: int | None = None
    max_batch_tokens: int | None = None
    max_sequences: int | None = None
    graphs: bool | None = None  # replay small steps as CUDA graphs; by default, on a GPU
    overlap: bool | None = None  # launch each step before the last is read; likewise
    hang_seconds: float = 120.0  # an engine that finishes no step for this long is restarted
    no_fallback: bool = False  # refuse a model rather than run it on something slower
    kernel_cache: str | None = None  # the folder for compiled kernels; by default, Triton's own


class FallbackRefused(UnusableMachine):
    """The model would run on a CPU or on reference kernels, and --no-fallback forbids that."""


@dataclass(frozen=True, slots=True)
class Environment:
    """Everything besides the model and the request that the bits of an answer depend on."""

    dtype: str
    quantization: str | None
    device: str
    isa: str | None
    backend: str
    fallbacks: list[str] = field(default_factory=list)
    tensor_parallel: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    # These sentences explain the fallbacks. They change no bits, so no fingerprint includes them.
    warnings: list[str] = field(default_factory=list, compare=False)
    kv_dtype: str | None = None  # None: the cache has the type that goes with `dtype`
