"""Adapters that peft itself writes for the tiny models."""

import json
import warnings

import torch

from testkit.forward import transformers_model


@torch.no_grad()
def tiny_adapter(folder, base, prompt, tokens=None, as_pickle=False, **settings):
    """Save an adapter whose every trained tensor is random. Returns peft's logits, unmerged.

    `tokens` resizes the embeddings first.
    """
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = transformers_model(base)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"):
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        model = get_peft_model(model, LoraConfig(**settings)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.08 * torch.randn_like(parameter)
        model.save_pretrained(folder, safe_serialization=not as_pickle)
    return model(input_ids=torch.tensor([prompt])).logits[0]


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def plain_adapter(folder, base_name, seed=0):
    """An adapter for the tiny Llama, for tests that need not wait for peft's import."""
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    settings = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(base_name)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    a, b = torch.randn(2, 2, 64, generator=torch.Generator().manual_seed(seed)) / 4
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T.contiguous()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
