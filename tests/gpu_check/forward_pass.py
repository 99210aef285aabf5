"""Whole forward passes in each weight format, against transformers on the same values."""

import torch
from checkpoints import REAL_HEADS, small_checkpoint

from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.fp8 import has_fp8
from batchmill.worker.loader.load import load_model
from testkit.forward import logits_of, random_tokens, transformers_logits, transformers_model
from testkit.quantizers import FORMATS, quantize_model

CASES = [
    *(("llama", form) for form in [None, *FORMATS]),
    *(("mixtral", form) for form in (None, "gptq-act-order", "fp8", "awq")),
    *((family, None) for family in ("qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "granitemoe")),
    *((family, None) for family in REAL_HEADS),
]
# Their scales let a card with FP8 tensor cores round the projections' inputs to FP8.
IN_FP8 = ("ct-fp8", "fp8", "fp8-static", "modelopt-fp8", "modelopt-mixed")
TOY_CASES = [("llama", "quip"), ("mixtral", "fp8")]
# Of the error that transformers makes in the same types, which is the only fair measure.
MOST_ERROR = 3


def compare(part, shard=(0, 1)):
    index, count = shard
    cases = TOY_CASES if part.toy else CASES
    # A large step and a small one take different tiles, and the second reads the cache.
    length, chunk = (40, 34) if part.toy else (820, 800)
    prompt, failed = random_tokens(length), []
    backend = CheckedBackend(part.triton())
    for family, form in cases[len(cases) * index // count : len(cases) * (index + 1) // count]:
        stored = plain = small_checkpoint(part, family)
        if form:
            stored, plain = quantize_model(plain, part.new_folder(), *FORMATS[form])
        exact = transformers_logits(plain, prompt)
        (ours,) = logits_of(load_model(stored, backend), [prompt], chunk)
        theirs = _rounded_logits(plain, prompt, part.dtype, form in IN_FP8 and has_fp8(backend.isa))
        has_experts = family in ("mixtral", "nemotron_h", "gpt_oss") or family.endswith("moe")
        error, their_error = (_error(logits, exact, has_experts) for logits in (ours, theirs))
        part.add(errors={"family": family, "format": form, "ours": error, "theirs": their_error})
        if not error <= MOST_ERROR * their_error:
            failed.append((family, form))
    assert not failed, failed


@torch.inference_mode()
def _rounded_logits(folder, prompt, dtype, in_fp8):
    def to_fp8(module, inputs):
        x, *others = inputs
        scales = x.float().abs().amax(-1, keepdim=True) / 448
        return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(dtype), *others

    model = transformers_model(folder, dtype)
    for name, module in model.named_modules():
        if in_fp8 and name.endswith(("_proj", "experts")):
            module.register_forward_pre_hook(to_fp8)
    return model(torch.tensor([prompt]), use_cache=False).logits[0]


def _error(logits, exact, has_experts):
    """The worst token's. Rounding sends a few tokens to other experts, so those are let off."""
    errors = (logits.float() - exact).norm(dim=1) / exact.norm(dim=1)
    return float(torch.quantile(errors, 0.75 if has_experts else 1))
