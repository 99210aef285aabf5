"""Every variant of a kernel that the engine launches on one card."""

from collections.abc import Iterator
from itertools import product

import torch

from batchmill.kernels.gpu import TritonBackend
from batchmill.kernels.gpu.linear import product_of
from batchmill.kernels.gpu.tiles import MatmulTile, card_for
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec
from batchmill.kernels.ops.encoder import EncoderAttention, MeanPool, PackedSequences
from batchmill.kernels.ops.linear import Projection
from batchmill.kernels.ops.rows import LayerNorm
from batchmill.kernels.weights import Format
from testkit.kernels import E8P, ROTATED_INT8, dense, fp4, fp8, integer
from testkit.offline_gpu import DTYPES
from testkit.offline_gpu.compiler import Variant, recording
from testkit.offline_gpu.models import (
    AWKWARD,
    CACHE_SIZES,
    LLAMA_3_8B,
    META,
    MIXTRAL_8X7B,
    QWEN_2_5_7B,
    checked_backend,
    empty,
    integers,
    load,
    meta_weight,
    model_config,
    run_steps,
)
from testkit.tiles import tiles_of, with_one_tile

RANKS = {LLAMA_3_8B.family: (2, 4, 8), QWEN_2_5_7B.family: (2, 4), MIXTRAL_8X7B.family: (2, 4, 8)}
MODELS = (LLAMA_3_8B, QWEN_2_5_7B, MIXTRAL_8X7B)
BFLOAT16, ACT_ORDER = dense(torch.bfloat16), integer(4, 128, asymmetric=True, reordered=True)
# Zero points are data. So is the size of a group, but for whether 32 divides it.
FORMATS = [
    *(dense(getattr(torch, dtype)) for dtype in DTYPES),
    *(integer(bits, group_size) for bits in (2, 3, 4, 8) for group_size in (16, 128)),
    ACT_ORDER,
    fp8(16),
    *map(fp4, (16, 32)),
    E8P,
]
# On 8-bit tensor cores, the run's 16-bit type changes only the stores.
EIGHT_BIT = [ROTATED_INT8, fp8()]
HEAD_DIMS = (64, 128, 256, 512)


def every_variant(capability: int, dtype: str) -> list[Variant]:
    """Those of the start-up check too."""
    with recording(capability) as variants:
        with checked_backend(dtype) as backend:  # slow, and its own variants suit any format
            for config, form in product(MODELS, (BFLOAT16, ACT_ORDER)):
                load(backend, config, {"": form}, 1)
        backend = TritonBackend(META, getattr(torch, dtype))
        row_counts = (1, *backend.branch_rows[1:])
        for config, form in product(MODELS, FORMATS + EIGHT_BIT * (dtype != "float16")):
            run_steps(backend, config, {"": form}, 1, row_counts)
        for config, form in product(MODELS, (BFLOAT16, ACT_ORDER)):
            for ranks in RANKS[config.family]:
                run_steps(backend, config, {"": form}, ranks, row_counts)
        for config in AWKWARD if dtype != "float16" else []:  # which has bfloat16's tiles
            run_steps(backend, config, {"": BFLOAT16}, 1, row_counts)
        for head_dim in HEAD_DIMS if dtype == "bfloat16" else [128]:
            _attend_in_int8(backend, head_dim)
        for head_dim in (32, 64, 128):
            _encode(backend, head_dim)
    return list(variants)


def sample(capability: int) -> Iterator[Variant]:
    """A few variants that have every kernel, weight format, type and size of tile between them."""
    with recording(capability) as variants:
        for dtype, form in product(DTYPES, (BFLOAT16, ACT_ORDER)):
            backend = TritonBackend(META, getattr(torch, dtype))
            run_steps(backend, MIXTRAL_8X7B, {"": form}, 1, backend.branch_rows)
        backend = TritonBackend(META, torch.bfloat16)
        for form in FORMATS + EIGHT_BIT:
            run_steps(backend, LLAMA_3_8B, {"": form}, 1, backend.branch_rows)
        _attend_in_int8(backend, 128)
        _encode(backend, 64)
    return covering({variant: _traits(variant) for variant in variants})


def _attend_in_int8(backend: TritonBackend, head_dim: int) -> None:
    spec = AttentionSpec(32, 8, head_dim, 1.0, empty(16, head_dim), int8_cache=True)
    kernel, qkv = backend.make(spec), empty(3, spec.qkv_width, dtype=backend.dtype)
    batch = AttentionMetadata(integers(3), integers(3), integers(4), integers(3, 3))
    kernel(qkv, batch, kernel.new_cache(CACHE_SIZES.blocks))


def _encode(backend: TritonBackend, head_dim: int) -> None:
    """An encoder's own kernels, with 16 heads."""
    width, sequences = 16 * head_dim, PackedSequences(integers(3), 200)
    qkv = empty(300, 3 * width, dtype=backend.dtype)
    mixed = backend.make(EncoderAttention(16, head_dim))(qkv, sequences)
    backend.make(Projection(meta_weight(BFLOAT16, 4 * width, width), gelu=True))(mixed)
    normed = backend.make(LayerNorm(empty(width), empty(width), 1e-5))(empty(300, width))
    backend.make(MeanPool(width))(normed, sequences)


def table_of(form: Format, capability: int) -> str:
    """The name of the card's tiles for a format, in a 16-bit run."""
    return product_of(meta_weight(form, 64, 128), card_for(f"sm_{capability}"), torch.bfloat16)[0]


def matmul_variant(
    capability: int, dtype: torch.dtype, form: Format, tile: MatmulTile, inputs: int = 4096
) -> Variant:
    with recording(capability) as variants:
        kernel = TritonBackend(META, dtype).make(Projection(meta_weight(form, 4096, inputs)))
        kernel.card = with_one_tile(kernel.card, tile)
        kernel(empty(256, inputs, dtype=dtype))
    return list(variants)[-1]


def hopper_variants() -> list[Variant]:
    """In each 16-bit type: each format in each tile, whole and ragged, and attention."""
    card, found = card_for("sm_90"), []
    for dtype in (torch.bfloat16, torch.float16):
        for form, inputs in product(FORMATS + EIGHT_BIT, (4096, 1056)):
            tiles = tiles_of(getattr(card, table_of(form, 90)))
            found += [matmul_variant(90, dtype, form, tile, inputs) for tile in tiles]
        with recording(90) as variants:
            for head_dim in HEAD_DIMS:
                config = model_config("llama", 1024, 1024, 8, 2, 1024, head_dim=head_dim)
                run_steps(TritonBackend(META, dtype), config, {"": BFLOAT16}, 1, [3])
                _attend_in_int8(TritonBackend(META, dtype), head_dim)
            for head_dim in (32, 64):
                _encode(TritonBackend(META, dtype), head_dim)
        found += [variant for variant in variants if variant.name.endswith("_attention_kernel")]
    return list(dict.fromkeys(found))


def hopper_sample() -> Iterator[Variant]:
    """Each format in each type, and each packed tile both whole and ragged."""

    def traits(variant: Variant) -> set[object]:
        given = variant.arguments
        if variant.name != "matmul_kernel":
            return {given.get("queries"), given["HEAD_DIM"]}
        form = {(given["ENCODING"], given["BITS"], given["x"])}
        if given["codes"] != "*i32":  # they go from shared memory to the tensor cores
            return {*form}
        tile = given["OUTPUTS"], given["ROWS"]
        return {
            *form,
            (tile, "ragged", given["RAGGED"]),
            (tile, "scale width", given["SCALE_WIDTH"]),
        }

    return covering({variant: traits(variant) for variant in hopper_variants()})


def covering(left: dict[Variant, set[object]]) -> Iterator[Variant]:
    """Few variants that have all these traits between them."""
    while any(left.values()):
        chosen = max(left, key=lambda variant: len(left[variant]))
        yield chosen
        done = left[chosen]
        left = {variant: rest - done for variant, rest in left.items()}


def _traits(variant: Variant) -> set[object]:
    given = variant.arguments
    if variant.name == "_prepare_kernel" and given["scales"]:
        return {given["y"]}
    if variant.name != "matmul_kernel":
        return {(variant.name, given.get("queries") == "*i8")}
    names = [("ENCODING", "BITS", "x_scales"), ("SCALE_WIDTH",), ("x",), ("OUTPUTS", "ROWS")]
    return {tuple((name, given[name]) for name in trait) for trait in names}
