"""Finds the variants that a model launches and its start-up check did not.

`python -m testkit.offline_gpu.unchecked CAPABILITY DTYPE` prints them as JSON, for each case.
"""

import json
import sys
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from batchmill.kernels.ops.sampler import SamplingKernel
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.model_runner import cuda_graphs
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.engine.request import EngineRequest, SamplingParams
from batchmill.worker.engine.sampling import sampler
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.sampling.table import SamplingBatch
from batchmill.worker.layers.model import Model
from batchmill.worker.models.config import ModelConfig
from testkit.kernels import E8P, ROTATED_INT8, dense, fp8, integer
from testkit.offline_gpu.compiler import Variant, recording
from testkit.offline_gpu.flagships import flagship, quantized
from testkit.offline_gpu.models import (
    AWKWARD,
    CACHE_SIZES,
    LLAMA_3_8B,
    META,
    MIXTRAL_8X7B,
    QWEN_2_5_7B,
    Formats,
    checked_backend,
    load,
    model_config,
)

# Triton tells 1 and multiples of 16 from other integers. The rest lie at and between the buckets.
ROW_COUNTS = (1, 16, 47, 128, 200, 512, 1000, 1500, 4000, 16384)
GRAPH_ROWS = 8
BFLOAT16, INT4 = dense(torch.bfloat16), integer(4, 128)
ACT_ORDER = integer(4, 128, asymmetric=True, reordered=True)
# A dense layer, then one with 36 experts and a shared one. No width is a multiple of 16.
SHARED_EXPERT = model_config(
    *("qwen2_moe", 1050, 2810, 6, 2, 32001),
    head_dim=64,
    num_hidden_layers=2,
    mlp_only_layers=[0],
    num_experts=36,
    num_experts_per_tok=4,
    moe_intermediate_size=1400,
    shared_expert_intermediate_size=5630,
)


class Case(NamedTuple):
    config: ModelConfig
    forms: Formats
    ranks: int = 1
    int8_cache: bool = False


CASES = {
    "dense": Case(LLAMA_3_8B, {"": BFLOAT16}),
    "act-order on 4 ranks": Case(QWEN_2_5_7B, {"lm_head": BFLOAT16, "": ACT_ORDER}, 4),
    "E8P": Case(LLAMA_3_8B, {"lm_head": BFLOAT16, "": E8P}),
    "mixed formats": Case(LLAMA_3_8B, {"v_proj": integer(8), "up_proj": fp8(), "": integer(3, 16)}),
    "wide heads": Case(AWKWARD[1], {"": integer(2, 64)}),
    "act-order experts on 2 ranks": Case(MIXTRAL_8X7B, {"proj": ACT_ORDER, "": BFLOAT16}, 2),
    "int8 experts and cache": Case(MIXTRAL_8X7B, {"proj": ROTATED_INT8, "": BFLOAT16}, 1, True),
    "E8P experts": Case(MIXTRAL_8X7B, {"proj": E8P, "": BFLOAT16}),
    "experts in mixed formats": Case(
        MIXTRAL_8X7B, {"experts.0.": INT4, "up_proj": fp8(), "": BFLOAT16}
    ),
    "128 experts, head norms and an odd vocabulary": Case(AWKWARD[0], {"": BFLOAT16}),
    "a shared expert on 2 ranks": Case(SHARED_EXPERT, {"up_proj": integer(8), "": BFLOAT16}, 2),
    "the delta rule on 2 ranks": Case(flagship("Qwen3.6-27B"), quantized(fp8(128)), 2),
    "Mamba2 and a sigmoid router": Case(flagship("Nemotron-3-Nano-30B-A3B"), quantized(fp8())),
    "a short convolution": Case(flagship("LFM2-1.2B"), {"": BFLOAT16}),
    "heads of 512, shared KV and a cap": Case(flagship("gemma-4-E2B-it"), {"": BFLOAT16}),
    "sinks and biased experts": Case(flagship("gpt-oss-20b"), {"": BFLOAT16}),
    "norms across heads on 2 ranks": Case(flagship("OLMo-2-0425-1B-Instruct"), {"": BFLOAT16}, 2),
}


def checked_and_launched(
    capability: int, dtype: str, case: Case
) -> tuple[set[Variant], set[Variant]]:
    with recording(capability) as variants:
        with checked_backend(dtype) as backend:
            model, kernel = load(backend, *case)
        checked = set(variants)
        variants.clear()
        _serve(model, kernel)
    return checked, set(variants)


def _serve(model: Model, kernel: SamplingKernel) -> None:
    """Steps through the engine's own forward pass, graphs and sampler, which all pass slices."""
    with _without_cuda():
        forward = ModelRunner(model, KvCache(model, CACHE_SIZES))
        chooser = sampler.Sampler(model.logits, kernel, model.info.vocab_size, META)
        for rows in ROW_COUNTS:
            hidden = forward(forward.dummy_tokens(rows), _batch(rows))
            chooser.score(
                hidden[: chooser.slab_rows], [0] * min(rows, chooser.slab_rows), rows % 21
            )
        forward.graphs = cuda_graphs.CudaGraphs(model, forward.cache, GRAPH_ROWS, GRAPH_ROWS)
        assert forward.graphs.capture()
        hidden = forward(forward.dummy_tokens(5), _batch(5))
        biased = EngineRequest([0], 1, SamplingParams(logit_bias={0: 1.0}))
        for plain in range(4):
            settings, logprobs = np.ones((6, plain + 1), np.float32), np.ones(plain + 1, np.int64)
            batch = SamplingBatch(settings, logprobs, plain, [SamplingState(biased)])
            chooser.sample(hidden[: plain + 1], batch)
            chooser.score(hidden[plain:], [0] * (len(hidden) - plain), 0)


def _batch(rows: int) -> HostBatch:
    """Every row is wanted. Meta tensors keep only the shapes."""
    sequences = min(rows, 48)
    column, tables = np.zeros(rows, np.int32), np.zeros((sequences, 1 + rows % 32), np.int32)
    first_rows, slots = np.zeros(sequences + 1, np.int32), np.zeros((sequences, 2), np.int32)
    return HostBatch(column, column, first_rows, tables, tables, slots, column, [], [])


def _without_cuda() -> ExitStack:
    stack = ExitStack()
    for replacement in (
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        patch.object(cuda_graphs, "record", lambda steps, device: steps),
        patch.object(sampler, "to_host", lambda tensor: tensor),
        patch.dict(sampler._SLAB_LOGITS, meta=sampler._SLAB_LOGITS["cuda"]),
    ):
        stack.enter_context(replacement)
    return stack


def _report(capability: int, dtype: str, case: Case) -> dict[str, list[str]]:
    checked, launched = checked_and_launched(capability, dtype, case)
    return {
        "launched": sorted(variant.name for variant in launched),
        "unchecked": sorted(f"{variant.name} {variant.key}" for variant in launched - checked),
    }


if __name__ == "__main__":
    capability, dtype = int(sys.argv[1]), sys.argv[2]
    print(json.dumps({name: _report(capability, dtype, case) for name, case in CASES.items()}))
