"""Applies a PEFT adapter to a checkpoint's tensors, which are then merged as they are read."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from batchmill.worker.checkpoint.adapter_experts import ExpertNames
from batchmill.worker.checkpoint.merging import Factors, Held, LowRank, ReplacedRows
from batchmill.worker.checkpoint.tensors import FLOATS, Tensors, plain_name
from batchmill.worker.checkpoint.weight_files import adapter_weight_file, files_in
from batchmill.worker.errors import ModelError
from batchmill.worker.models.adapter import read_adapter, unmergeable
from batchmill.worker.models.blocks import Decoder, Experts

_PREFIX = "base_model.model."
_TOWER = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)
_LINEAR, _EMBEDDING = ".lora_A.weight", ".lora_embedding_A"
_TOKENS = ".token_adapter.trainable_tokens_delta"
_TRAINED = re.compile(r"\.lora_|\.trainable_tokens_")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|original_module|token_adapter)\b")


def apply_adapter(tensors: Tensors, folder: Path, decoder: Decoder, dtype: torch.dtype) -> None:
    """A merged matrix is rounded once, to `dtype`."""
    _Merger(tensors, folder, decoder, dtype).apply()


class _Merger:
    def __init__(self, base: Tensors, folder: Path, decoder: Decoder, dtype: torch.dtype) -> None:
        self._base = base
        self._decoder = decoder
        self._dtype = dtype
        self._config = read_adapter(folder)
        # Names stay as peft had them, since its patterns match those.
        self._own = Tensors(
            [adapter_weight_file(files_in(folder))],
            torch.device("cpu"),
            lambda stored: stored.removeprefix(_PREFIX),
        )
        self._unused = {name for name in self._own.unread if not _TOWER.match(name)}
        self._experts = ExpertNames(decoder, base)
        # Every expert of a stack needs columns from all over its B, so the last few are kept.
        self._latest = lru_cache(2)(lambda read: read())
        pair = f"{decoder.embeddings}.weight", f"{decoder.lm_head}.weight"
        self._twins = dict([pair, pair[::-1]]) if decoder.tied_embeddings else {}

    def apply(self) -> None:
        names = sorted(self._unused)
        if not names:
            raise ModelError("The adapter holds no tensor of the language model.")
        self._untie(names)
        # A module's own copy comes last, so that it wins over its twin's tensor.
        whole = [name for name in names if not _TRAINED.search(name)]
        for name in sorted(whole, key=self._config.is_trained_copy):
            self._replace(name)
        for name in names:
            if name.endswith(_TOKENS):
                self._replace_tokens(name.removesuffix(_TOKENS))
        for name in names:
            if name.endswith(_EMBEDDING):
                self._merge_embedding(name.removesuffix(_EMBEDDING))
            elif name.endswith(_LINEAR):
                module = name.removesuffix(_LINEAR)
                if found := self._experts.stack_at(plain_name(_unwrapped(module))):
                    self._merge_stack(module, *found)
                else:
                    self._merge_linear(module)
        if self._unused:
            raise _fits_nothing(min(self._unused))

    def _untie(self, names: list[str]) -> None:
        """peft changes each half of a tied pair by itself, so both must exist."""
        modules = tuple(name.removesuffix("weight") for name in self._twins)
        if any(plain_name(name).startswith(modules) for name in names):
            for name, twin in self._twins.items():
                if name not in self._base and twin in self._base:
                    self._base.put(name, *self._base.place(twin))

    def _replace(self, name: str) -> None:
        """A tensor that was saved whole: of modules_to_save, a bias, or resized embeddings."""
        target = self._target(_unwrapped(name), name)
        self._unused.discard(name)
        self._base.put(target, *self._own.place(name))
        if target in self._twins and not self._config.is_trained_copy(name):
            self._base.put(self._twins[target], *self._own.place(name))

    def _replace_tokens(self, module: str) -> None:
        target = self._target(f"{module}.weight", module + _TOKENS)
        tokens, (height, width) = self._config.trained_tokens(module), self._base.entry(target).grid
        if not tokens or not all(0 <= token < height for token in tokens):
            raise self._config.settings.invalid("trainable_token_indices", f"ids below {height}")
        values = self._reader(module + _TOKENS, len(tokens), width)()
        for name in filter(None, [target, self._twins.get(target)]):
            container, stored = self._base.place(name)
            table = ReplacedRows(container, stored, self._dtype, tokens, values)
            self._base.put(name, table, stored)

    def _merge_embedding(self, module: str) -> None:
        if self._config.is_dora:
            raise unmergeable(f"DoRA on embeddings ({module})")
        target = self._target(f"{module}.weight", module + _EMBEDDING)
        (tokens, width), rank = self._base.entry(target).grid, self._config.rank(module)
        read_a = self._reader(module + _EMBEDDING, rank, tokens)
        read_b = self._reader(f"{module}.lora_embedding_B", width, rank)
        self._merge(target, lambda _: Factors(read_a().T, read_b().T), module)

    def _merge_linear(self, module: str) -> None:
        if len(self._own.entry(module + _LINEAR).shape) != 2:
            raise unmergeable(f"LoRA on a convolution ({module})")
        weight = f"{module}.weight"
        target = self._target(weight, module + _LINEAR)
        key = weight if self._config.targets_parameter(weight) else module
        (outputs, inputs), rank = self._base.entry(target).grid, self._config.rank(key)
        read_a = self._reader(module + _LINEAR, rank, inputs)
        read_b = self._reader(f"{module}.lora_B.weight", outputs, rank)
        magnitudes = None
        if self._config.is_dora:
            magnitudes = self._reader(f"{module}.lora_magnitude_vector", outputs)()[0]
        self._merge(target, lambda _: Factors(read_b(), read_a()), key, magnitudes)
        if (added := f"{module}.lora_B.bias") in self._own:
            name = f"{target.removesuffix('weight')}bias"
            bias = self._reader(added, outputs)()[0].float() * self._config.scaling(key)
            if name in self._base:
                bias += self._base.vector(name, outputs).cpu()
            self._base.put(name, Held(name, bias), name)

    def _merge_stack(self, module: str, layer: str, spec: Experts) -> None:
        """peft's target_parameters. Only their sizes tell which stack the factors belong to."""
        name_a, name_b = module + _LINEAR, f"{module}.lora_B.weight"
        inputs = self._own.entry(name_a).grid[1]
        outputs = self._own.entry(name_b).grid[0] if name_b in self._own else 0
        is_flipped = self._config.flips_stacks(spec.transposed)
        size = (inputs, outputs) if is_flipped else (outputs, inputs)
        if not (stack := self._experts.stack_of_size(layer, spec, *size)):
            raise _fits_nothing(name_a)
        key = f"{_unwrapped(module)}.{stack.parameter}"
        rank, count = self._config.rank(key), spec.count
        read_a = self._reader(name_a, count * rank, inputs)
        read_b = self._reader(name_b, outputs, rank * count)

        def factors(first: int, rows: slice, matrix: int) -> Factors:
            expert = first + matrix
            a = read_a(rows=range(expert * rank, (expert + 1) * rank))
            b = self._latest(read_b)[:, expert::count]
            left, right = (a.T, b.T) if is_flipped else (b, a)
            return Factors(right.T, left.T) if spec.transposed else Factors(left[rows], right)

        for name, expert, rows in stack.parts:
            self._merge(self._target(name, name_a), partial(factors, expert, rows), key)

    def _merge(
        self,
        target: str,
        factors: Callable[[int], Factors],
        key: str,
        magnitudes: Tensor | None = None,
    ) -> None:
        """`key` is the name by which peft's patterns know the target."""
        container, stored = self._base.place(target)
        dtype, shape = self._base.entry(target)
        if dtype not in FLOATS or len(shape) < 2:
            raise unmergeable(f"LoRA on {stored}, which is not a matrix of floats,")
        scaling = self._config.scaling(key)
        merged = LowRank(container, stored, self._dtype, factors, scaling, magnitudes)
        self._base.put(target, merged, stored)

    def _target(self, name: str, changed_by: str) -> str:
        """The base's name for a tensor."""
        for target in self._experts.spellings(plain_name(name)):
            if target in self._base:
                return target
        raise _fits_nothing(changed_by)

    def _reader(self, name: str, *shape: int) -> Callable[..., Tensor]:
        """Check one of the adapter's tensors now. Reading it later keeps it out of memory."""
        if name not in self._own:
            raise ModelError(f"The adapter has no tensor {name}.")
        if (found := self._own.entry(name).shape) != shape:
            raise ModelError(
                f"The adapter's tensor {name} has shape {list(found)}, where its rank and this "
                f"base imply {list(shape)}. Is this the base that it was trained on?"
            )
        self._unused.discard(name)
        return partial(self._own.read, name)


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _fits_nothing(name: str) -> ModelError:
    return ModelError(
        f"The adapter's tensor {name} fits nothing in the base, and answers that ignored it could "
        "be wrong. Is this the base that it was trained on?"
    )
