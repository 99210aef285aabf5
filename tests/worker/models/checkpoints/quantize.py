"""Has the real quantizers write the checkpoints in this folder, from a tiny random model.

    python3 -m venv /tmp/quantizers && /tmp/quantizers/bin/pip install -r requirements.txt
    /tmp/quantizers/bin/python quantize.py [NAME…]

Each expected.json comes from transformers in float32, holding the weights that the quantizer says
it stored. Nothing of Batchmill takes part, and activations are never quantized.
"""

import copy
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parents[2] / "support"))
os.environ |= {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1"}

from testkit.models import tiny_model  # noqa: E402

SETTINGS = ("config", "quantize_config", "quantization_config", "hf_quant_config")
KEPT = (*(f"{name}.json" for name in SETTINGS), "model.safetensors")


def tokens(count, seed):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def auto_round(source, target, format, **settings):
    """Between quantizing and packing, its model holds the rounded weights."""
    from auto_round import AutoRound

    quantizer = AutoRound(
        load(source),
        AutoTokenizer.from_pretrained(source),
        iters=0,
        disable_opt_rtn=True,
        amp=False,
        device_map="cpu",
        **settings,
    )
    model, _ = quantizer.quantize()
    with torch.no_grad():
        logprobs = scores(model)
    quantizer.save_quantized(str(target), format=format)
    return "auto-round", logprobs


def gptqmodel(source, target, **settings):
    for name in ("torchvision.transforms", "torchvision.transforms.functional", "torchvision"):
        sys.modules[name] = Mock(__spec__=ModuleSpec(name, None))  # imported, but only for images
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    quantizer = GPTQModel.load(str(source), config, dtype=torch.float16)
    samples = [tokens(64, seed).tolist() for seed in range(100, 116)]
    samples = [{"input_ids": it, "attention_mask": [1] * len(it)} for it in samples]
    quantizer.quantize(samples, backend=BACKEND.TORCH)
    quantizer.save(str(target))

    model = load(source)
    stored = GPTQModel.load(str(target), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    for name, module in stored.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            model.get_submodule(name).weight.data = module.dequantize_weight().T.contiguous()
    return "gptqmodel", scores(model)


def llmcompressor(source, target, scheme):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    group = preset_name_to_scheme(scheme, ["Linear"])
    if group.weights.group_size == 128:  # wider than this model
        group.weights.group_size = 32
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    quantized = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    oneshot(model=quantized, recipe=recipe)
    quantized.save_pretrained(target, save_compressed=True)

    model = load(source)
    unpacking = CompressedTensorsConfig(run_compressed=False)
    stored = AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.float32, quantization_config=unpacking
    )
    for name, module in stored.named_modules():
        if hasattr(module, "weight_scale"):
            model.get_submodule(name).weight.data = module.weight.data
    return "llmcompressor", scores(model)


def llmcompressor_fp4(source, target, scheme):
    """It unpacks FP4 to bfloat16, which rounds. Its own rounding step gives float32."""
    from compressed_tensors.quantization import fake_quantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    quantized, model = load(source), load(source)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=quantized, recipe=recipe)
    for name, module in quantized.named_modules():
        if hasattr(module, "weight_scale"):
            model.get_submodule(name).weight.data = fake_quantize(
                module.weight.data,
                module.weight_scale,
                None,
                module.quantization_scheme.weights,
                global_scale=getattr(module, "weight_global_scale", None),
            )
    quantized.save_pretrained(target, save_compressed=True)
    return "llmcompressor", scores(model)


def modelopt(source, target, attention, mlp):
    """Attention and the MLP each take the named recipe. The KV cache gets scales too."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    recipe = copy.deepcopy(getattr(quantization, mlp))
    for rule in getattr(quantization, attention)["quant_cfg"]:
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            pattern = f"*self_attn*{rule['quantizer_name']}"
            recipe["quant_cfg"].append(rule | {"quantizer_name": pattern})
    recipe["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    quantized = quantization.quantize(load(source), recipe, lambda it: it(tokens(64, 100)[None]))
    export_hf_checkpoint(quantized, export_dir=target)

    model, stored = load(source), load_file(target / "model.safetensors")
    for name, module in model.named_modules():
        if (scale := stored.get(f"{name}.weight_scale")) is None:
            continue
        given = module.weight.shape, torch.float32, stored[f"{name}.weight"]
        if (second := stored.get(f"{name}.weight_scale_2")) is None:
            module.weight.data = FP8QTensor(*given).dequantize(scale=scale)
        else:
            module.weight.data = NVFP4QTensor(*given).dequantize(
                scale=scale, double_scale=second, block_sizes={-1: 16}
            )
    return "nvidia-modelopt", scores(model)


@torch.no_grad()
def scores(model):
    prompt = tokens(48, seed=0)
    logprobs = model(prompt[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, prompt[1:, None])[:, 0]


def _gptq(bits, group_size):
    return partial(auto_round, format="auto_gptq", bits=bits, group_size=group_size, sym=True)


_AWQ = partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False)
_FP8, _NVFP4 = "FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"
_OWN = partial(auto_round, format="auto_round", bits=4, group_size=32)
_OWN_FP4 = partial(auto_round, format="auto_round", act_bits=16, act_data_type="float")
_SAMPLES = {"dataset": [tokens(64, 100)[None]], "seqlen": 64, "nsamples": 1, "batch_size": 1}
_BY_LAYER = {
    "k_proj": {"bits": 16},
    "v_proj": {"bits": 8, "group_size": 64},
    "down_proj": {"bits": 2, "group_size": 16},
}
CHECKPOINTS = {
    "qwen2-gptq-2bit": _gptq(2, 32),
    "qwen2-gptq-3bit": _gptq(3, 32),
    "qwen2-gptq-4bit": _gptq(4, 32),
    "qwen2-gptq-8bit": _gptq(8, 64),
    "mixtral-gptq-4bit": _gptq(4, 64),
    "qwen2-awq-4bit": _AWQ,
    "mixtral-awq-4bit": _AWQ,
    "qwen2-gptq-2bit-asym": partial(gptqmodel, bits=2, group_size=16, sym=False),
    "qwen2-gptq-4bit-actorder": partial(
        gptqmodel, bits=4, group_size=32, sym=False, desc_act=True, act_group_aware=False
    ),
    "qwen2-gptq-4bit-v2": partial(gptqmodel, bits=4, group_size=32, sym=False, format="gptq_v2"),
    "qwen2-ct-w4a16": partial(llmcompressor, scheme="W4A16"),
    "qwen2-ct-w4a16-asym": partial(llmcompressor, scheme="W4A16_ASYM"),
    "qwen2-ct-w8a8": partial(llmcompressor, scheme="W8A8"),
    "qwen2-ct-fp8": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    "qwen2-ct-nvfp4": partial(llmcompressor_fp4, scheme="NVFP4A16"),
    "qwen2-ct-mxfp4": partial(llmcompressor_fp4, scheme="MXFP4A16"),
    "qwen2-modelopt-fp8": partial(modelopt, attention=_FP8, mlp=_FP8),
    "qwen2-modelopt-nvfp4": partial(modelopt, attention=_NVFP4, mlp=_NVFP4),
    "qwen2-modelopt-mixed": partial(modelopt, attention=_FP8, mlp=_NVFP4),
    "qwen2-autoround-mixed": partial(_OWN, sym=True, layer_config=_BY_LAYER),
    "qwen2-autoround-4bit-asym": partial(_OWN, format="auto_round:gptqmodel", sym=False),
    "qwen2-autoround-nvfp4": partial(_OWN_FP4, scheme="NVFP4", **_SAMPLES),
    "qwen2-autoround-mxfp4": partial(_OWN_FP4, scheme="MXFP4"),
    "qwen2-autoround-2bit-asym": partial(_OWN, bits=2, sym=False),
}


def write(name, scratch):
    family = name.partition("-")[0]
    source = scratch / "source"
    plain = tiny_model(scratch / "plain", family, torch_dtype="float16", num_hidden_layers=1)
    load(plain).half().save_pretrained(source)
    AutoTokenizer.from_pretrained(plain).save_pretrained(source)
    writer, logprobs = CHECKPOINTS[name](source, scratch / "quantized")

    written = next((scratch / "quantized").rglob("config.json")).parent
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir()
    for file in (written / it for it in KEPT if (written / it).exists()):
        shutil.copyfile(file, HERE / name / file.name)
    expected = {
        "writer": f"{writer} {version(writer)}",
        "prompt": tokens(48, seed=0).tolist(),
        "logprobs": [round(it, 6) for it in logprobs.tolist()],
    }
    (HERE / name / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)  # the tools leave logs where they run
            write(name, Path(folder))
