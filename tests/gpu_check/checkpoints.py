"""Checkpoints of random weights: large ones made on the device, and small ones in real files."""

import json
import math
import os
import zlib

import torch

from batchmill.worker.checkpoint import tensors
from batchmill.worker.checkpoint.containers import Entry
from testkit.models import COMMON, EXPERTS, tensor_shapes, tiny_model, write_tokenizer

LLAMA_3_8B = COMMON | {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
QWEN_2_5_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
MIXTRAL_8X7B = {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}
MODELS = {
    "llama": LLAMA_3_8B,
    "qwen": LLAMA_3_8B | QWEN_2_5_7B,
    "mixtral": LLAMA_3_8B | EXPERTS | MIXTRAL_8X7B,
}
TOY = {name: value for name, value in COMMON.items() if name != "torch_dtype"}
# Its sizes are aligned, as real models' are, and each tested group size divides them but one.
SMALL = {
    "hidden_size": 768,
    "intermediate_size": 1536,
    "num_attention_heads": 6,
    "max_position_embeddings": 2048,
}
# The heads of these families' flagships, which decide the variants of their kernels.
REAL_HEADS = {
    "qwen3_5": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron_h": {"head_dim": 128, "mamba_head_dim": 64, "ssm_state_size": 128},
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "sliding_window": 128},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128},
}
FP8_SPREAD = 64  # of the codes, well within their range of 448


def config_of(name, toy):
    return MODELS[name] | (TOY if toy else {})


def small_checkpoint(part, family, **settings):
    sizes = {} if part.toy else SMALL | REAL_HEADS.get(family, {})
    return tiny_model(part.new_folder(), family, **sizes, **settings)


def random_checkpoint(part, model, weights, layers=None):
    """The folder, and the `quantize` that gives it these `weights`: bf16, int8, int4 or fp8.

    Its file is a hole of the right size. This process's loader gets each tensor from the device.
    """
    config = config_of(model, part.toy) | ({"num_hidden_layers": layers} if layers else {})
    if weights == "fp8":
        config |= {"quantization_config": {"quant_method": "fp8"}}
    container, folder = RandomTensors(config, part.device), part.new_folder()
    tensors.open_container = lambda path: container
    size = sum(math.prod(e.shape) * e.dtype.itemsize for e in container.entries.values())
    (folder / "model.safetensors").touch()
    os.truncate(folder / "model.safetensors", size)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    _fill_vocabulary(folder / "tokenizer.json", config["vocab_size"])
    return folder, weights if weights.startswith("int") else None


class RandomTensors:
    """A `Container`. A tensor has the same values whenever it is read whole."""

    def __init__(self, config, device):
        self._device, self.entries = device, {}
        for name, shape in tensor_shapes(config).items():
            self.entries[name] = Entry(torch.bfloat16, shape)
            if "quantization_config" in config and name.endswith("_proj.weight"):
                self.entries[name] = Entry(torch.float8_e4m3fn, shape)
                self.entries[f"{name}_scale"] = Entry(torch.float32, ())

    def read(self, name, rows, columns):
        values = torch.ones(len(rows), len(columns), device=self._device)
        entry = self.entries[name]
        if name.endswith("_scale"):
            inputs = self.entries[name.removesuffix("_scale")].shape[1]
            values /= FP8_SPREAD * inputs**0.5
        elif "norm" not in name:
            spread = FP8_SPREAD if entry.dtype.itemsize == 1 else entry.shape[-1] ** -0.5
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            values.normal_(std=spread, generator=generator).clamp_(-4 * spread, 4 * spread)
        return values.to(entry.dtype)


def _fill_vocabulary(path, size):
    """The sampler works only on the ids that the tokenizer knows."""
    tokenizer = json.loads(path.read_text())
    known = tokenizer["model"]["vocab"]
    known |= {f"word{id}": id for id in range(len(known), size)}
    path.write_text(json.dumps(tokenizer))
