"""A format that cannot be loaded is refused by name, from its settings where they show it."""

import re

import pytest
from safetensors.torch import load_file, save_file

from batchmill.worker.errors import ModelError
from batchmill.worker.loader.load import load_model
from batchmill.worker.models.config import read_config
from testkit.models import edit_config, tiny_model
from testkit.quantizers import FORMATS, quantize_model

UP = "model.layers.1.mlp.up_proj"
MX = {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"}


def groups(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("modelopt-fp8", {"quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        ("modelopt-nvfp4", {"group_size": 32}, "NVFP4 in groups of 32"),
        ("modelopt-mixed", {"quantized_layers": {UP: {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ("ct-nvfp4", groups(type="float", num_bits=4, group_size=64), "in groups of 64"),
        ("ct-fp8", groups(type="float", scale_dtype="torch.uint8"), "MXFP8"),
        ("auto-round", {"packing_format": "mlx"}, "'mlx'"),
        ("auto-round", {"extra_config": {UP: {"bits": 6}}}, "6 bits"),
        ("auto-round", {"data_type": "int_asym_dq"}, "'int_asym_dq'"),
        ("auto-round", {"act_bits": 8}, "8-bit activations"),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "rotated"),
        ("auto-round", MX | {"bits": 8}, "'mx_fp' at 8 bits"),
        ("auto-round-awq", {"extra_config": {UP: {"bits": 8}}}, "8 bits"),
    ],
)
def test_from_the_settings_alone(tmp_path, name, changes, words):
    edit_config(tiny_model(tmp_path), quantization_config=FORMATS[name][0] | changes)
    with pytest.raises(ModelError, match=re.escape(words)):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "words"),
    [
        ("ct-mxfp4", "weight_scale", lambda it: it.fill_(255), "makes weights NaN"),
        ("ct-mxfp4", "weight_scale", lambda it: it[:, :1], "weight_scale has shape"),
        ("ct-nvfp4", "weight_scale", lambda it: it.float(), "weight_scale is float32"),
        ("ct-nvfp4", "weight_packed", lambda it: it[:, :16], "weight_packed has shape"),
        ("ct-nvfp4", "weight_global_scale", lambda it: it * 0, "makes weights NaN"),
        ("ct-nvfp4", "weight_global_scale", lambda it: it.repeat(2), "global_scale has shape"),
        ("modelopt-nvfp4", "weight_scale_2", lambda it: it / 0, "holds NaN"),
        ("modelopt-nvfp4", "weight_scale_2", None, "or weight_scale_2"),
    ],
)
def test_broken_fp4(tmp_path, reference, name, suffix, change, words):
    folder, _ = quantize_model(tiny_model(tmp_path / "source"), tmp_path, *FORMATS[name])
    tensors = {key: it.clone() for key, it in load_file(folder / "model.safetensors").items()}
    tensor = tensors.pop(f"{UP}.{suffix}")
    if change:
        tensors[f"{UP}.{suffix}"] = change(tensor).contiguous()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=words):
        load_model(folder, reference)


def test_auto_round_that_states_the_wrong_packing(tmp_path, reference):
    settings = FORMATS["auto-round"][0] | {"sym": True}
    source = tiny_model(tmp_path / "source")
    folder, _ = quantize_model(source, tmp_path, settings, FORMATS["gptq-4"][1])
    with pytest.raises(ModelError, match="Set packing_format to 'auto_round:auto_gptq'"):
        load_model(folder, reference)
