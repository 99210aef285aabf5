"""A setting that changes the mathematics is applied or refused, from config.json alone."""

import json
import re

import pytest

from batchmill.worker.errors import ModelError
from batchmill.worker.models.config import read_config
from testkit.models import COMMON, FAMILIES

LONGROPE = {"type": "longrope", "long_factor": [1, 2], "short_factor": [1, 2]}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 262144}}, "dual_chunk_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "an object for each layer type"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "differs by layer type"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral3", {"model_type": "mistral3", "text_config": {"model_type": "x"}}, "model_type"),
        ("nemotron_h", {"n_group": 2}, "n_group"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, '"X"'),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("nemotron_h", {"n_groups": 3}, "3 unequal groups"),
        ("nemotron_h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("qwen3_5", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("phi3", {"rope_scaling": LONGROPE}, "of 8 positive numbers"),
        ("llama", {"model_type": "qwen3_vl", "text_config": {"model_type": "qwen3"}}, "'qwen3_vl'"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, family, changes, words):
    config = {"model_type": family} | COMMON | FAMILIES[family] | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=re.escape(words)):
        read_config(tmp_path)


def test_a_wrapper_may_state_the_type_and_the_end_tokens_at_either_level(tmp_path):
    text = COMMON | FAMILIES["gemma3"] | {"torch_dtype": "bfloat16"}
    config = {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106], "dtype": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = read_config(tmp_path)
    assert (found.dtype, found.eos_token_ids) == ("bfloat16", {1, 106})
