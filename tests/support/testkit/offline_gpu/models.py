"""Runs the engine's own layers at real models' shapes, on meta tensors."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from torch import Tensor

from batchmill.kernels import hadamard
from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.check.comparison import Comparison, Run
from batchmill.kernels.gpu import TritonBackend, packing
from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.rows import Norm
from batchmill.kernels.ops.sampler import LogitEdits, SamplerSpec, SamplingKernel, SamplingTensors
from batchmill.kernels.weights import Encoding, Format, Weight
from batchmill.worker.checkpoint.matrix import Matrix, Side, stack
from batchmill.worker.engine.kv_cache.sizes import CacheSizes
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.layers import linear
from batchmill.worker.layers.block import ForwardBatch
from batchmill.worker.layers.model import Model
from batchmill.worker.layers.parallel import Rank
from batchmill.worker.layers.rope import rotary_table
from batchmill.worker.loader.build import build_model
from batchmill.worker.models.blocks import RmsNorm
from batchmill.worker.models.config import ModelConfig
from testkit.flagships import config_from

META = torch.device("meta")
CACHE_SIZES = CacheSizes(1 << 17, 1 << 17, 1 << 13)  # over 2³¹ elements in each layer

Formats = dict[str, Format]  # a matrix has the format of the first key that its name contains


def model_config(
    family: str, width: int, mlp_width: int, heads: int, kv_heads: int, words: int, **more: object
) -> ModelConfig:
    fields = {
        "model_type": family,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "num_hidden_layers": 1,
    }
    return config_from(fields | more)


LLAMA_3_8B = model_config("llama", 4096, 14336, 32, 8, 128256)
QWEN_2_5_7B = model_config("qwen2", 3584, 18944, 28, 4, 152064)
MIXTRAL_8X7B = model_config(
    "mixtral", 4096, 14336, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2
)
_MANY_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
AWKWARD = [
    # Head norms, many experts, and an odd vocabulary.
    model_config("qwen3_moe", 2048, 6144, 32, 4, 49155, **_MANY_EXPERTS),
    # Wide heads, and a width that no tile divides.
    model_config("llama", 1056, 4096, 8, 4, 32000, head_dim=256),
]


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def integers(*shape: int) -> Tensor:
    return empty(*shape, dtype=torch.int32)


@cache
def meta_weight(form: Format, outputs: int, inputs: int) -> Weight:
    """A rotated format is rotated as widely as `inputs` allows, as --quantize does it."""
    if form.encoding is Encoding.FLOAT:
        return Weight.dense(empty(outputs, inputs, dtype=form.float_dtype))
    groups = -(-inputs // (form.group_size or inputs))
    zeros = form.shared_zero
    return Weight(
        form.encoding,
        form.bits,
        inputs,
        empty(outputs, inputs * form.bits // 8, dtype=torch.uint8),
        empty(outputs, groups),
        empty(outputs, groups, dtype=torch.uint8) if zeros is None else zeros,
        form.group_size,
        torch.arange(inputs, dtype=torch.int32) if form.reordered else None,
        rotation=hadamard.widest(inputs) if form.rotation > 1 else 1,
    )


def _side(size: int) -> Side:
    return Side(empty(size), torch.eye(size // (size & -size)), size)


@cache
def _meta_matrix(form: Format, outputs: int, inputs: int) -> Matrix:
    sides = (_side(inputs), _side(outputs)) if form.encoding is Encoding.E8P else None
    return Matrix(meta_weight(form, outputs, inputs), sides=sides)


@contextmanager
def _repeating_no_work() -> Iterator[None]:
    """A layer's experts are all one object here, and operations on meta tensors are slow."""
    stack_once = cache(stack)
    packers = {name: cache(getattr(packing, name)) for name in ("_pack_codes", "_pack_scales")}
    with (
        patch.object(linear, "stack", lambda matrices: stack_once(tuple(matrices))),
        patch.multiple(packing, **packers),
    ):
        yield


class _Checkpoint:
    """As much of `Checkpoint` as layers are built from."""

    quantization = None

    def __init__(self, forms: Formats) -> None:
        self._forms = forms

    def _format(self, name: str) -> Format:
        return next(form for part, form in self._forms.items() if part in name)

    def has(self, module: str) -> bool:
        return False

    def first_of(self, *modules: str) -> str:
        return modules[0]

    def has_tensor(self, name: str) -> bool:
        return name.endswith(".bias")

    def skip(self, module: str) -> None:
        pass

    def vector(self, name: str, size: int) -> Tensor:
        return empty(size)

    def table(self, name: str, shape: tuple[int, int]) -> Tensor:
        return empty(*shape, dtype=torch.bfloat16)

    def norm(self, spec: RmsNorm, parent: str | None = None) -> Norm:
        return Norm(empty(spec.size), spec.eps)

    def as_head(self, matrix: Matrix) -> Matrix:
        return matrix

    def stored(self, name: str, shape: tuple[int, int], rows: Sized | None = None) -> Matrix:
        outputs = shape[0] if rows is None else len(rows)
        return Matrix(meta_weight(self._format(name), outputs, shape[1]))

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        rows: Sized | None = None,
        columns: Sized | None = None,
        after: Norm | None = None,
    ) -> Matrix:
        outputs = shape[0] if rows is None else len(rows)
        inputs = len(columns or range(shape[1]))
        return _meta_matrix(self._format(name), outputs, inputs)


@contextmanager
def checked_backend(dtype: str) -> Iterator[CheckedBackend]:
    """The real start-up check. It compares nothing, because meta tensors have no values."""

    def launch(comparison: Comparison, runs: Iterable[Run], reference: object) -> None:
        list(runs)

    with patch.object(Comparison, "add", launch):
        backend = CheckedBackend(TritonBackend(META, getattr(torch, dtype)))
        yield backend
    assert not backend.fallbacks, backend.failures


def load(
    backend: Backend, config: ModelConfig, forms: Formats, ranks: int, int8_cache: bool = False
) -> tuple[Model, SamplingKernel]:
    """The layers of the first of `ranks`, the head, and the sampler."""
    rank = Rank(0, ranks, lambda tensor: tensor.new_empty(ranks, *tensor.shape))
    rotary = partial(rotary_table, positions=16, device=META)
    with _repeating_no_work():
        model = build_model(config, _Checkpoint(forms), backend, rank, rotary, int8_cache)
    return model, backend.make(SamplerSpec(config.vocab_size - 3, config.vocab_size))


def run_steps(
    backend: Backend, config: ModelConfig, forms: Formats, ranks: int, row_counts: Iterable[int]
) -> None:
    """A step of each size."""
    model, sampler = load(backend, config, forms, ranks)
    caches = KvCache(model, CACHE_SIZES).tensors
    for rows in row_counts:
        column, setting, tables = integers(rows), empty(rows), integers(rows, rows)
        batch = ForwardBatch(
            column, column, integers(rows + 1), tables, tables, integers(rows, 2), column, column
        )
        logits = model.logits(model.forward(batch, caches))
        edits = LogitEdits(column, setting, tables, *[column] * 6)
        sampler.edit(logits, edits._replace(divisor=setting))
        sampler.best(logits)
        sampler.score(logits, column, rows % 21)
        sampler.draw(logits, SamplingTensors(*[setting] * 6)._replace(top_k=column))
