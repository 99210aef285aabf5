"""The families in the formats that they are published in, whole and split over ranks."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker.loader.load import load_model
from testkit.forward import logits_of, random_tokens, transformers_logits, transformers_model
from testkit.models import WRAPPERS, tiny_model
from testkit.quantizers import FORMATS, GPT_OSS, fp8_stack, gptq, quantize_model
from testkit.ranks import load_ranks, run_ranks

PROMPT = random_tokens(24)
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
CASES = [
    ("qwen3_5", "fp8-block"),
    ("qwen3_5", "auto-round"),
    ("qwen3_5_moe", "fp8-block"),
    ("qwen3_5_moe", "modelopt-nvfp4"),
    ("qwen3_5_moe", "gptq-4"),
    ("qwen3_next", "ct-nvfp4"),
    ("qwen3_next", "awq"),
    ("lfm2", "ct-w4a16"),
    ("nemotron_h", "modelopt-mixed"),
    ("nemotron_h", "modelopt-fp8"),
    ("granitemoehybrid", "ct-fp8"),
    ("gemma3", "ct-w4a16"),
    ("gemma4", "modelopt-nvfp4"),
    ("gemma4_unified", "ct-fp8"),
    ("ministral3", "ct-mxfp4"),
    ("mistral3", "fp8-static"),
    ("muse_glimmer", "ct-fp8-block"),
    ("phi3", "awq"),
    ("phi3", "gptq-act-order"),
    ("olmo2", "ct-w8a8"),
    ("olmo3", "auto-round-awq"),
]


def source_model(tmp_path, family, **changes):
    """Inside its wrapper, if it has one."""
    return tiny_model(tmp_path / "source", family, wrapped=family in WRAPPERS, **changes)


def assert_matches(folders, backend, ranks=2):
    folder, plain = folders
    expected = transformers_logits(plain, PROMPT)
    (whole,) = logits_of(load_model(folder, backend), [PROMPT])
    torch.testing.assert_close(whole, expected, atol=3e-4, rtol=0)
    if ranks > 1:
        split = run_ranks(load_ranks(folder, backend, ranks), [PROMPT])
        torch.testing.assert_close(split, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_family_in_a_format(tmp_path, reference, family, name):
    source = source_model(tmp_path, family)
    assert_matches(quantize_model(source, tmp_path, *FORMATS[name]), reference)


@pytest.mark.parametrize(("width", "ranks"), [(128, 2), (96, 4)])  # 24 cuts a group of 32
def test_gpt_oss_in_mxfp4(tmp_path, reference, width, ranks):
    source = source_model(tmp_path, "gpt_oss", intermediate_size=width)
    assert_matches(quantize_model(source, tmp_path, **GPT_OSS), reference, ranks)


def test_gpt_oss_in_mxfp4_on_the_fast_kernels(tmp_path, backend):
    folders = quantize_model(source_model(tmp_path, "gpt_oss"), tmp_path, **GPT_OSS)
    assert_matches(folders, backend, ranks=1)


def test_gemmas_experts_stored_one_by_one(tmp_path, reference):
    source = source_model(tmp_path, "gemma4", **GEMMA_EXPERTS)
    assert_matches(quantize_model(source, tmp_path, *FORMATS["modelopt-nvfp4"]), reference)


@pytest.mark.parametrize(
    ("name", "block"), [("fp8-block", (48, 48)), ("fp8-static", (None, None))], ids=str
)
def test_fp8_experts_stay_stacked(tmp_path, reference, name, block):
    """48 does not divide an expert's outputs, so each expert's blocks start afresh."""
    source = source_model(tmp_path, "qwen3_5_moe")
    stacked = {name: it.clone() for name, it in transformers_model(source).state_dict().items()}
    save_file(stacked, source / "model.safetensors")
    folders = quantize_model(
        source, tmp_path, *FORMATS[name], stacks=partial(fp8_stack, block=block)
    )
    stored = load_file(folders[0] / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj_scale_inv" in stored
    assert_matches(folders, reference)


def test_a_quantizers_patterns_use_the_stored_names(tmp_path, reference):
    """Groups of 32 and of 48 both cut 64 inputs in two, so only the pattern tells them apart."""

    def writer(matrix, name):
        return gptq(matrix, name, bits=4, group=48 if "v_proj" in name else 32, g_idx=False)

    extra = {"model.language_model.layers.1.self_attn.v_proj": {"group_size": 48}}
    settings = FORMATS["auto-round-mixed"][0] | {"extra_config": extra}
    folders = quantize_model(source_model(tmp_path, "qwen3_5"), tmp_path, settings, writer)
    assert_matches(folders, reference, ranks=1)
