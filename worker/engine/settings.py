"""What an engine is started with, and what it says of itself once it is ready."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Machine:
    """The machine options. None lets the engine choose."""

    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    tensor_parallel: int = 1
    kv_cache_mb: int | None = None
    max_batch_tokens: int | None = None
    graphs: bool | None = None  # replay small steps as CUDA graphs; by default, on a GPU
    overlap: bool | None = None  # launch each step before the last is read; likewise
    hang_seconds: float = 120.0  # an engine that finishes no step for this long is restarted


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
