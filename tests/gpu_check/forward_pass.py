"""Whole forward passes in each weight format, against transformers on the same values."""

import torch
from checkpoints import REAL_HEADS, small_checkpoint

from batchmill.kernels.check import CheckedBackend
from batchmill.worker.loader.load import load_model
from testkit.forward import logits_of, random_tokens, transformers_logits
from testkit.quantizers import FORMATS, quantize_model

CASES = [
    *(("llama", form) for form in [None, *FORMATS]),
    *(("mixtral", form) for form in (None, "gptq-act-order", "fp8", "awq")),
    *((family, None) for family in ("qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "granitemoe")),
    *((family, None) for family in REAL_HEADS),
]
TOY_CASES = [("llama", "quip"), ("mixtral", "awq")]
# Of the error that transformers makes in the same 16-bit type, which is the only fair measure.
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
        theirs = transformers_logits(plain, prompt, part.dtype)
        has_experts = family in ("mixtral", "nemotron_h", "gpt_oss") or family.endswith("moe")
        error, their_error = (_error(logits, exact, has_experts) for logits in (ours, theirs))
        part.add(errors={"family": family, "format": form, "ours": error, "theirs": their_error})
        if not error <= MOST_ERROR * their_error:
            failed.append((family, form))
    assert not failed, failed


def _error(logits, exact, has_experts):
    """The worst token's. Rounding sends a few tokens to other experts, so those are let off."""
    errors = (logits.float() - exact).norm(dim=1) / exact.norm(dim=1)
    return float(torch.quantile(errors, 0.75 if has_experts else 1))
