"""Checkpoints of random weights at real models' shapes."""

import json

import torch

from testkit.models import COMMON, EXPERTS, tensor_shapes, write_tokenizer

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
TWO_LAYERS = LLAMA_3_8B | {"num_hidden_layers": 2}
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
    "llama-layers": TWO_LAYERS,
    "qwen-layers": TWO_LAYERS | QWEN_2_5_7B,
    "mixtral-layers": TWO_LAYERS | EXPERTS | MIXTRAL_8X7B,
}
TOY = {name: value for name, value in COMMON.items() if name != "torch_dtype"}


def config_of(name, toy):
    return MODELS[name] | (TOY if toy else {})


def write_model(folder, config, device):
    """Matrices of one shape are shifted views of one buffer, which a pickle stores once. So the
    file is small, while the loaded model has a copy of each."""
    generator = torch.Generator(device).manual_seed(0)
    buffers, tensors = {}, {}
    for index, (name, shape) in enumerate(tensor_shapes(config).items()):
        size, shift = torch.Size(shape).numel(), 8 * index
        if "norm" in name:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
            continue
        if shape not in buffers:
            values = torch.randn(size + 8192, generator=generator, device=device)
            buffers[shape] = (values / shape[-1] ** 0.5).bfloat16().cpu()
        tensors[name] = buffers[shape][shift : shift + size].view(shape)
    folder.mkdir(parents=True)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    _fill_vocabulary(folder / "tokenizer.json", config["vocab_size"] - 3)
    return folder


def _fill_vocabulary(path, size):
    """The sampler works only on the ids that the tokenizer knows."""
    tokenizer = json.loads(path.read_text())
    known = tokenizer["model"]["vocab"]
    known |= {f"word{id}": id for id in range(len(known), size)}
    path.write_text(json.dumps(tokenizer))
