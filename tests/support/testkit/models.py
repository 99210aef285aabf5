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
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GEMMA_4 = WINDOWS | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 4.0}
GEMMA_4_EXPERTS = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
MINISTRAL_3 = {
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 16,
        "llama_4_scaling_beta": 0.3,
    },
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": EXPERTS,
    "qwen2_moe": SHARED_EXPERT,
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "granitemoe": EXPERTS | MULTIPLIERS,
    "granite": MULTIPLIERS,
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "qwen3_5": DELTA_RULE,
    "qwen3_5_moe": DELTA_RULE | SHARED_EXPERT,
    "qwen3_next": DELTA_RULE | SHARED_EXPERT,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64, "conv_bias": True},
    "nemotron_h": {
        "hybrid_override_pattern": "ME*-",
        "num_hidden_layers": 4,
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.5,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 128,
    },
    "granitemoehybrid": EXPERTS
    | MULTIPLIERS
    | {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
        "shared_intermediate_size": 128,
    },
    "gemma3": WINDOWS | {"head_dim": 32, "query_pre_attn_scalar": 24},
    "gemma4": GEMMA_4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 288,
    },
    "gemma4_unified": GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 9, "swiglu_limit": 1.5},
    "ministral3": MINISTRAL_3,
    "mistral3": MINISTRAL_3 | {"model_type": "ministral3"},
    "muse_glimmer": {"head_dim": 16, "sliding_window": 9, "qk_scale_factor": 1.5},
    "phi3": {"pad_token_id": 0},
    "olmo2": {},
    "olmo3": WINDOWS,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
# The families that are published inside a multimodal wrapper, and a small tower for each.
WRAPPERS = {
    "qwen3_5": {"vision_config": QWEN_TOWER | {"out_hidden_size": 64}},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER | {"out_hidden_size": 64}},
    "gemma3": {"vision_config": TOWER | {"num_hidden_layers": 1}},
    "gemma4": {"vision_config": TOWER | {"num_hidden_layers": 1, "position_embedding_size": 8}},
    "gemma4_unified": {},
    "mistral3": {"vision_config": TOWER | {"num_hidden_layers": 1}},
    "muse_glimmer": {
        "vision_config": TOWER | {"num_hidden_layers": 1},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
}
ONLY_WRAPPED = ("mistral3", "muse_glimmer")  # transformers has no text-only model of these


def tiny_model(folder, family="llama", seed=0, wrapped=False, **config_overrides):
    """Write a model with a byte-level tokenizer and a chat template. Overrides go by the names
    in config.json, such as `max_position_embeddings=4096` or `torch_dtype="bfloat16"`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    text_type = f"{family}_text" if family in WRAPPERS else family
    config = {"model_type": text_type} | COMMON | FAMILIES[family] | config_overrides
    if wrapped or family in ONLY_WRAPPED:
        outer = {key: config[key] for key in ("torch_dtype", "eos_token_id", "tie_word_embeddings")}
        config = {"model_type": family, "text_config": config} | outer | WRAPPERS[family]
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
        if "norm" in name or name.endswith(("scale", "scalar", ".D")):
            values = 1 + 0.2 * values
        elif name.endswith("A_log"):
            values -= 2  # so that a state lasts for many tokens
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


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


@cache
def _shapes_in_transformers(config_json):
    """The tensors that `save_pretrained` would write for transformers' own model."""
    from transformers import AutoConfig
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(**json.loads(config_json))
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    saved = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    stored = revert_weight_conversion(model, dict(model.named_parameters()) | buffers)
    return {name: tuple(tensor.shape) for name, tensor in sorted(stored.items())}
