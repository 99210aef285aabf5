"""What cannot be run rightly is refused, by name."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker.errors import ModelError
from batchmill.worker.loader.load import load_model
from testkit.models import edit_config, tiny_model
from testkit.quantizers import FORMATS, quantize_model

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def refused(reference):
    def check(folder, words, quantize=None):
        with pytest.raises(ModelError, match=re.escape(words)):
            load_model(folder, reference, quantize)

    return check


def model_in(tmp_path, name, family="llama", **sizes):
    source = tiny_model(tmp_path / "source", family, **sizes)
    return quantize_model(source, tmp_path, *FORMATS[name])[0] if name else source


def rewrite(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def quantization(name, **changes):
    return {"quantization_config": FORMATS[name][0] | changes}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma2"}, "family 'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling has no factor"),
        ({"rope_scaling": {"type": "yarn", "rope_theta": 1}}, "above 1 for YaRN, not 1"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e308}}, "once scaled"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "64"}, "hidden_size in config.json should be a whole number"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"max_position_embeddings": 10**9}, "max_position_embeddings"),
        ({"vocab_size": 300}, "lm_head.weight has shape [288, 64]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "qwen2"}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        (quantization("gptq-4", checkpoint_format="marlin"), "'marlin'"),
        (quantization("gptq-4", is_marlin_format=True), "'marlin'"),
        (quantization("gptq-4", pack_dtype="int16"), "int16"),
        (quantization("gptq-4", dynamic={".*": {"bits": 6}}), "6 bits"),
        (quantization("awq", version="gemv"), "'gemv'"),
        (quantization("ct-w4a16", format="mxfp8-quantized"), "'mxfp8-quantized'"),
        (quantization("ct-w4a16", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (quantization("ct-w4a16", transform_config={"config_groups": {}}), "transform_config"),
        (quantization("fp8", fmt="e5m2"), "e5m2"),
        (quantization("quip", codebook="E8P12RVQ3B"), "E8P12RVQ3B"),
    ],
)
def test_settings_that_cannot_be_honoured(tmp_path, refused, changes, words):
    refused(edit_config(tiny_model(tmp_path), **changes), words)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    ("family", "name", "tensor"),
    [
        ("llama", None, "model.embed_tokens.weight"),
        ("llama", None, "model.norm.weight"),
        ("llama", None, f"{UP}.weight"),
        ("qwen2", None, "model.layers.0.self_attn.v_proj.bias"),
        ("granitemoe", None, "model.layers.1.block_sparse_moe.input_linear.weight"),
        ("mixtral", "awq", "model.layers.1.block_sparse_moe.experts.3.w2.scales"),
        ("llama", "gptq-8", f"{UP}.scales"),
        ("llama", "ct-w4a16", f"{UP}.weight_scale"),
        ("llama", "quip", f"{UP}.SU"),
    ],
)
def test_a_value_that_is_not_finite(tmp_path, refused, family, name, tensor, value):
    folder = model_in(tmp_path, name, family, torch_dtype="bfloat16")
    rewrite(folder, lambda tensors: tensors[tensor].view(-1)[-3:-2].fill_(value))
    refused(folder, f"{tensor} holds NaN or infinity")


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_nan_among_fp8_codes(tmp_path, refused, byte):
    folder = model_in(tmp_path, "fp8")
    rewrite(folder, lambda tensors: tensors[f"{UP}.weight"].view(torch.uint8)[5, 7].fill_(byte))
    refused(folder, f"{UP}.weight holds NaN")


@pytest.mark.parametrize(
    ("name", "stated", "words"),
    [
        ("gptq-4", quantization("gptq-4", checkpoint_format="gptq_v2"), "format to 'gptq' "),
        ("gptq-3-v2", quantization("gptq-3-v2", checkpoint_format="gptq"), "format to 'gptq_v2'"),
        ("gptq-4", quantization("awq"), "q_proj.qweight has shape"),
        ("awq", quantization("gptq-4"), "q_proj.qweight has shape"),
        ("awq", {"quantization_config": None}, "q_proj is quantized in a way"),
        ("ct-w8a8", {"quantization_config": None}, "q_proj.weight is int8"),
        ("quip", quantization("quip", use_rand=False), "Hadamard matrix of order 12"),
    ],
)
def test_tensors_that_belie_the_settings(tmp_path, refused, name, stated, words):
    refused(edit_config(model_in(tmp_path, name, intermediate_size=96), **stated), words)


def test_a_group_index_out_of_range(tmp_path, refused):
    folder = model_in(tmp_path, "gptq-4")
    refused(rewrite(folder, lambda tensors: tensors[f"{UP}.g_idx"][3].fill_(99)), f"{UP}.g_idx")


def test_a_tensor_that_the_family_would_ignore(tmp_path, refused):
    folder = edit_config(tiny_model(tmp_path, "qwen3"), model_type="llama")
    refused(folder, "model.layers.0.self_attn.k_norm.weight is no part of a llama model")


def test_lora_adapters(tmp_path, refused):
    folder = tiny_model(tmp_path / "unmerged")
    rewrite(folder, lambda tensors: tensors.update({f"{UP}.lora_A.weight": torch.ones(2, 64)}))
    refused(folder, "LoRA adapter")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(tmp_path, "LoRA adapter")


def test_quantizing_twice(tmp_path, refused):
    refused(model_in(tmp_path, "awq"), "quantized already (awq-int4)", quantize="int8")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:8] + b"[" + data[9:], "header cannot be read"),
        (lambda data: b"<html>Not Found</html>", "no safetensors header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_weight_file(tmp_path, refused, damage, words):
    path = tiny_model(tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    refused(tmp_path, words)


@pytest.mark.parametrize(
    ("shard", "words"), [("b.safetensors", "lists b.safetensors"), ("../b", "outside its folder")]
)
def test_a_missing_shard(tmp_path, refused, shard, words):
    (tiny_model(tmp_path) / "model.safetensors").rename(tmp_path / "a.safetensors")
    refused(tmp_path, "has no weights")
    index = {"weight_map": {"x": "a.safetensors", "y": shard}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, words)


class TouchesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_that_would_run_code(tmp_path, refused):
    (tiny_model(tmp_path) / "model.safetensors").unlink()
    torch.save({"x": TouchesFileWhenUnpickled(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    refused(tmp_path, "weights_only=True")
    assert not (tmp_path / "ran").exists()


def test_a_config_that_is_not_json(tmp_path, refused):
    (tiny_model(tmp_path) / "config.json").write_text('{"model_type": "llama",}')
    refused(tmp_path, "config.json is not valid JSON")
