"""Tiny random models. A family's entry in FAMILIES has it compared with transformers."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0 to 2; the last is the EOS
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n")]
TOKENS = len(SPECIAL_TOKENS) + 256 + len(MERGES)  # the models have more logits than this
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 0,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": EXPERTS,
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "granitemoe": EXPERTS | MULTIPLIERS,
    "granite": MULTIPLIERS,
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
}


def tiny_model(folder, family="llama", seed=0, **config_overrides):
    """Write a model with a byte-level tokenizer and a chat template. Overrides go by the names
    in config.json, such as `max_position_embeddings=4096` or `torch_dtype="bfloat16"`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | COMMON | FAMILIES[family] | config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": config["eos_token_id"]})
    )
    save_file(_random_tensors(config, seed), folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*SPECIAL_TOKENS, *alphabet, *("".join(pair) for pair in MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[2],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _random_tensors(config, seed):
    """Each matrix keeps its input's size, so that every layer and the context matter."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        values = torch.randn(shape, generator=generator)
        if "norm" in name:
            values = 1 + 0.2 * values
        elif len(shape) == 1 or "embed" in name:
            values *= 0.3
        else:
            values *= (2 if "lm_head" in name else 1.2) / shape[-1] ** 0.5
        tensors[name] = values.to(getattr(torch, config["torch_dtype"]))
    return tensors


def tensor_shapes(config):
    """Llama's are listed here, so that the many tests which need just any model stay quick."""
    if config["model_type"] != "llama":
        return _shapes_in_transformers(json.dumps(config))
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    matrices = {
        "self_attn": {
            "q": (queries, width),
            "k": (keys, width),
            "v": (keys, width),
            "o": (width, queries),
        },
        "mlp": {"gate": (inner, width), "up": (inner, width), "down": (width, inner)},
    }
    for (block, sizes), bias in zip(matrices.items(), ("attention_bias", "mlp_bias"), strict=True):
        for name, shape in sizes.items():
            layer[f"{block}.{name}_proj.weight"] = shape
            if config.get(bias):
                layer[f"{block}.{name}_proj.bias"] = shape[:1]
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


@cache
def _shapes_in_transformers(config_json):
    """The tensors that `save_pretrained` would write for transformers' own model."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(**json.loads(config_json))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    stored = revert_weight_conversion(model, dict(model.named_parameters()))
    return {name: tuple(tensor.shape) for name, tensor in sorted(stored.items())}
