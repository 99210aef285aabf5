"""The variants that the flagships launch, in the formats that they are published in."""

from collections.abc import Iterable, Iterator

import torch

from batchmill.kernels.gpu import TritonBackend
from batchmill.kernels.weights import Format
from batchmill.worker.models.config import ModelConfig
from testkit.flagships import FLAGSHIPS, config_from, one_layer_of_each_kind
from testkit.kernels import dense, fp4, fp8
from testkit.offline_gpu.compiler import Variant, recording
from testkit.offline_gpu.models import META, Formats, run_steps
from testkit.offline_gpu.variants import covering

BFLOAT16 = dense(torch.bfloat16)
IN_NVFP4 = ("gemma-4-26B", "gemma-4-31B", "Nemotron", "Qwen3.6", "Qwen3-3")
# Between them they have every kind of layer, and the most experts, slots and heads in a group.
SAMPLED = (
    "gemma-4-12B-it",
    "gpt-oss-20b",
    "Nemotron-3-Super-120B-A12B",
    "Qwen3.6-27B",
    "LFM2-1.2B",
)
# The sample has each value of these arguments. The other kernels are as in every older model.
TRAITS = {
    "_attention_kernel": ("HEAD_DIM", "sinks"),
    "rope_and_cache_kernel": ("PAIRS", "value_norm"),
    "_convolution_kernel": ("TAPS",),
    "_recurrence_kernel": ("skip",),
    "_route_kernel": ("sigmoid_bias",),
    "_weighted_sum_kernel": ("SLOTS",),
    "_gate_kernel": ("x",),
    "_cap_kernel": ("x",),
}


def quantized(form: Format) -> Formats:
    """Quantizers leave the head, the routers and the delta rule's steps as they are."""
    kept = dict.fromkeys(("router", "in_proj_a", "in_proj_b"), BFLOAT16)
    return kept | dict.fromkeys(("proj", "put_linear", "feed_forward.w"), form) | {"": BFLOAT16}


def formats_of(name: str) -> list[Formats]:
    """Scales by block and by row share their variants."""
    if name.startswith("gpt-oss"):
        return [{"": BFLOAT16}, {"experts": fp4(32), "": BFLOAT16}]
    nvfp4 = [{"lm_head": fp4(16)} | quantized(fp4(16))] if name.startswith(IN_NVFP4) else []
    return [{"": BFLOAT16}, quantized(fp8(128)), *nvfp4]


def flagship(name: str) -> ModelConfig:
    return one_layer_of_each_kind(config_from(FLAGSHIPS[name]))


def flagship_variants(capability: int, names: Iterable[str] = FLAGSHIPS) -> list[Variant]:
    with recording(capability) as variants:
        backend = TritonBackend(META, torch.bfloat16)
        for name in names:
            for forms in formats_of(name):
                run_steps(backend, flagship(name), forms, 1, (1, *backend.branch_rows[1:]))
    return list(variants)


def flagship_sample(capability: int) -> Iterator[Variant]:
    """Matmuls are slow to compile, so it has them only for Hopper, which has the hazards."""

    def traits(variant: Variant) -> set[object]:
        given = variant.arguments
        if variant.name == "matmul_kernel" and capability == 90:
            return {(given["ENCODING"], given["x"], given["EXPERTS"])}
        return {(variant.name, name, given[name]) for name in TRAITS.get(variant.name, ())}

    variants = flagship_variants(capability, SAMPLED)
    return covering({variant: traits(variant) for variant in variants})
