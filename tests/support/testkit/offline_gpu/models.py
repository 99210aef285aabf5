"""Makes the launches of real models' steps, on meta tensors."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from batchmill.kernels.interface import AttentionSpec, Batch, Draws, Norm, Projection
from batchmill.kernels.weights import Encoding, Weight

META = torch.device("meta")
CACHE_BLOCKS = 1 << 17  # over 2³¹ elements in each layer


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    head_dim: int = 128
    head_norms: bool = False


MODELS = {
    "Llama-3-8B": Shape(4096, 14336, 32, 8, 128256),
    "Qwen2.5-7B": Shape(3584, 18944, 28, 4, 152064),
    "Mixtral-8x7B": Shape(4096, 14336, 32, 8, 32000, experts=8),
    "Qwen3-8B": Shape(4096, 12288, 32, 8, 151936, head_norms=True),
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def norm(width):
    return Norm(empty(width), 1e-5)


@cache
def weight(form, outputs, inputs):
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
        integers(inputs) if form.reordered else None,
    )


def run_projections(backend, shape, form, row_counts):
    """A layer's matmuls and the output head, with weights in one format."""
    hidden, inner, attended = shape.hidden, shape.intermediate, shape.heads * shape.head_dim
    qkv_width = attended + 2 * shape.kv_heads * shape.head_dim

    def linear(outputs, inputs, **options):
        return backend.linear(Projection(weight(form, outputs, inputs), **options))

    qkv = linear(qkv_width, hidden, bias=empty(qkv_width), norm=norm(hidden))
    output = linear(hidden, attended)
    head = linear(shape.vocabulary, hidden, norm=norm(hidden), float32_output=True)
    if shape.experts:
        up = backend.grouped_linear([weight(form, 2 * inner, hidden)] * shape.experts, True)
        down = backend.grouped_linear([weight(form, hidden, inner)] * shape.experts, False)
    else:
        up, down = linear(2 * inner, hidden, norm=norm(hidden), gated=True), linear(hidden, inner)
    for rows in row_counts:
        residual = empty(rows, hidden)
        qkv(residual)
        output.add_to(residual, empty(rows, attended, dtype=backend.dtype))
        head(residual)
        if shape.experts:
            down(up(residual, integers(rows, 2)), integers(rows, 2))
        else:
            down.add_to(residual, up(residual))


def run_the_rest(backend, shape, row_counts):
    """Every kernel that does not depend on the weights' format."""
    spec = AttentionSpec(
        shape.heads, shape.kv_heads, shape.head_dim, 0.1, empty(8192, shape.head_dim)
    )
    if shape.head_norms:
        spec = replace(spec, query_norm=norm(shape.head_dim), key_norm=norm(shape.head_dim))
    attention, sampler = backend.attention(spec), backend.sampler(shape.vocabulary - 3)
    blocks = attention.new_cache(CACHE_BLOCKS)
    for rows in row_counts:
        residual, logits = empty(rows, shape.hidden), empty(rows, shape.vocabulary)
        qkv = empty(rows, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, dtype=backend.dtype)
        batch = Batch(integers(rows), integers(rows), integers(rows + 1), integers(rows, rows))
        attention(qkv, batch, blocks)
        backend.rms_norm(norm(shape.hidden))(residual)
        backend.gated_activation()(empty(rows, 2 * shape.intermediate, dtype=backend.dtype))
        sampler.best(logits)
        sampler.score(logits, integers(rows), rows % 21)
        sampler.draw(logits, Draws(*[empty(rows)] * 6)._replace(top_k=integers(rows)))
        if shape.experts:
            _run_routing(backend, shape, residual)


def _run_routing(backend, shape, residual):
    matrix = Weight.dense(empty(shape.experts, shape.hidden, dtype=backend.dtype))
    router = backend.linear(Projection(matrix, full_precision=True))
    mixer = backend.mixer(shape.experts, 2, True)
    _, shares = mixer.route(router(residual))
    outputs = torch.bfloat16 if backend.dtype == torch.bfloat16 else torch.float32
    mixer.add_to(residual, empty(2 * len(residual), shape.hidden, dtype=outputs), shares)
