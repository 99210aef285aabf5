"""The variants that the flagships launch, in the formats that they are published in."""

from collections.abc import Iterable

import torch

from batchmill.kernels.gpu import TritonBackend
from batchmill.kernels.weights import Format
from testkit.flagships import FLAGSHIPS, config_from, one_layer_of_each_kind
from testkit.kernels import dense, fp8
from testkit.offline_gpu.compiler import Variant, recording
from testkit.offline_gpu.models import META, Formats, run_steps

BFLOAT16 = dense(torch.bfloat16)


def quantized(form: Format) -> Formats:
    """Quantizers leave the head, the routers and the delta rule's steps as they are."""
    kept = dict.fromkeys(("router", "in_proj_a", "in_proj_b"), BFLOAT16)
    return kept | dict.fromkeys(("proj", "put_linear", "feed_forward.w"), form) | {"": BFLOAT16}


def formats_of(name: str) -> list[Formats]:
    return [{"": BFLOAT16}, quantized(fp8(128))]


def flagship(name: str):
    return one_layer_of_each_kind(config_from(FLAGSHIPS[name]))


def flagship_variants(capability: int, names: Iterable[str] = FLAGSHIPS) -> list[Variant]:
    with recording(capability) as variants:
        backend = TritonBackend(META, torch.bfloat16)
        for name in names:
            for forms in formats_of(name):
                run_steps(backend, flagship(name), forms, 1, (1, *backend.branch_rows[1:]))
    return list(variants)
