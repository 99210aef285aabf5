"""Each family, and each way to configure and store it, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker.layers.block import ForwardBatch
from batchmill.worker.loader.load import load_model
from batchmill.worker.models import config
from batchmill.worker.models.blocks import Attention
from batchmill.worker.models.config import read_config
from testkit.forward import (
    caches_for,
    logits_of,
    random_tokens,
    transformers_logits,
    transformers_model,
)
from testkit.models import FAMILIES, GEMMA_4_EXPERTS, WRAPPERS, edit_config, tiny_model

PROMPT = random_tokens(70)
WINDOW = {"sliding_window": 9, "use_sliding_window": True}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "tied granitemoe": ("granitemoe", {"tie_word_embeddings": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "bfloat16": ("llama", {"torch_dtype": "bfloat16", "rope_theta": 500000}),
    "odd sizes": ("llama", {"hidden_size": 72, "head_dim": 10, "intermediate_size": 101}),
    "one KV head": ("llama", {"num_key_value_heads": 1}),
    "linear RoPE": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic RoPE": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "llama3 RoPE": (
        "llama",
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "YaRN": ("qwen2", {"rope_scaling": YARN}),
    "tuned YaRN": (
        "qwen3",
        {"rope_scaling": YARN | {"beta_fast": 4, "attention_factor": 1.1, "truncate": False}},
    ),
    "YaRN with mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 0.5}}),
    "mistral window": ("mistral", {"sliding_window": 9}),
    "smollm3 window": ("smollm3", WINDOW),
    "smollm3 listed layers": ("smollm3", {"no_rope_layers": [0, 1]}),
    "mixtral window": ("mixtral", {"sliding_window": 9}),
    "qwen2 window": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2 window off": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen3 window": ("qwen3", WINDOW | {"max_window_layers": 1}),
    "qwen2_moe window": ("qwen2_moe", WINDOW | {"max_window_layers": 2}),
    "qwen3_moe window": ("qwen3_moe", WINDOW),
    "dense first layer": ("qwen2_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "sparse step": ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    "delta rule alone": ("qwen3_5", {"layer_types": None, "linear_value_head_dim": 20}),
    "partial YaRN": ("qwen3_5", {"rope_scaling": YARN, "partial_rotary_factor": 0.5}),
    "qwen3_next with a dense layer": (
        "qwen3_next",
        {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "lfm2 as published": (
        "lfm2",
        {"layer_types": None, "full_attn_idxs": [0], "block_ff_dim": 200},
    ),
    "latent experts": (
        "nemotron_h",
        {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True, "time_step_limit": [0.5, 1.0]},
    ),
    "granite with RoPE and no experts": (
        "granitemoehybrid",
        {"position_embedding_type": "rope", "num_local_experts": 0, "mamba_n_groups": 4},
    ),
    "gemma3 as published": (
        "gemma3",
        {
            "layer_types": None,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 500.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma4 with experts and heads of 512": ("gemma4", GEMMA_4_EXPERTS | {"global_head_dim": 512}),
    "longrope": (
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            "sliding_window": 40,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0] * 6,
                "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 9.5],
            },
        },
    ),
    "olmo3 YaRN": ("olmo3", {"rope_scaling": YARN}),
    "muse with listed RoPE": ("muse_glimmer", {"layer_rope_theta": [0, 10000.0]}),
    "mistral in its wrapper": ("mistral3", {"model_type": "mistral", "rope_parameters": None}),
}


def assert_matches(folder, backend, expected):
    (logits,) = logits_of(load_model(folder, backend), [PROMPT])
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def test_every_family_has_a_tiny_model():
    assert sorted(FAMILIES) == config.FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, backend, family):
    folder = tiny_model(tmp_path, family)
    assert_matches(folder, backend, transformers_logits(folder, PROMPT))


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_wrapper_runs_its_text_model(tmp_path, cpu, family, tied):
    folder = tiny_model(tmp_path, family, wrapped=True, tie_word_embeddings=tied)
    assert any("language_model" in name for name in load_file(folder / "model.safetensors"))
    assert_matches(folder, cpu, transformers_logits(folder, PROMPT))


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_old_and_new_configs_match_transformers(tmp_path, backend, family, changes):
    old = tiny_model(tmp_path / "old", family, **changes)
    expected = transformers_logits(old, PROMPT)
    assert_matches(old, backend, expected)

    transformers_model(old).save_pretrained(tmp_path / "new", max_shard_size="100KB")
    saved = (tmp_path / "new/config.json").read_text()
    assert "transformers_version" in saved and '"rope_scaling"' not in saved
    assert (tmp_path / "new/model.safetensors.index.json").exists()
    assert_matches(tmp_path / "new", backend, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_settings_take_the_defaults_of_transformers(tmp_path, reference, family):
    from transformers import AutoConfig

    sizes = {"hidden_size": 64, "num_attention_heads": 4}
    default = AutoConfig.for_model(family, **sizes).get_text_config()
    head_dim = default.to_dict().get("head_dim") or 16
    path = tiny_model(tmp_path, family, head_dim=head_dim) / "config.json"
    optional = ("rope_", "rms_norm_eps", "max_position", "sliding", "head_dim", "norm_topk")
    optional += ("qk_scale", "swiglu", "query_pre", "final_logit", "routed_scaling")
    settings = json.loads(path.read_text())
    text = settings.get("text_config", settings)
    for key in [key for key in text if key.startswith(optional)]:
        del text[key]
    path.write_text(json.dumps(settings))
    assert_matches(tmp_path, reference, transformers_logits(tmp_path, PROMPT))

    # A short prompt's logits cannot show these.
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path).get_text_config()
    eps_names = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")
    assert [ours.decoder.final_norm.eps] == [v for k, v in vars(theirs).items() if k in eps_names]
    assert ours.context_length == theirs.max_position_embeddings
    windows = [block.window or 0 for block in ours.decoder.blocks if isinstance(block, Attention)]
    assert max(windows) == (getattr(theirs, "sliding_window", None) or 0)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "nemotron_h"]
)
def test_experts_stacked_as_transformers_5_holds_them(tmp_path, reference, family):
    folder = tiny_model(tmp_path, family)
    expected = transformers_logits(folder, PROMPT)
    tensors = {name: t.clone() for name, t in transformers_model(folder).state_dict().items()}
    assert any(name.endswith("experts.down_proj") for name in tensors)
    save_file(tensors, folder / "model.safetensors")
    assert_matches(folder, reference, expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load(tmp_path, reference, zipped):
    folder = tiny_model(tmp_path)
    expected = transformers_logits(folder, PROMPT)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert_matches(folder, reference, expected)


def test_a_tied_pair_may_be_stored_under_the_name_of_the_head(tmp_path, reference):
    folder = tiny_model(tmp_path, tie_word_embeddings=True)
    expected = transformers_logits(folder, PROMPT)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    assert_matches(folder, reference, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tiny_model(tmp_path) / "config.json"
    clean = read_config(tmp_path)
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert read_config(tmp_path) == clean


def test_end_of_sequence_ids_come_from_the_generation_config_first(tmp_path):
    generation = tiny_model(tmp_path, eos_token_id=5) / "generation_config.json"
    generation.write_text('{"eos_token_id": [0, 7.0]}')
    assert read_config(tmp_path).eos_token_ids == {0, 7}
    generation.unlink()
    assert read_config(tmp_path).eos_token_ids == {5}


def test_switching_yarn_on_lengthens_the_context(tmp_path):
    assert read_config(tiny_model(tmp_path)).context_length == 512
    edit_config(tmp_path, rope_scaling=YARN | {"original_max_position_embeddings": 400})
    assert read_config(tmp_path).context_length == 6400


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_only_the_output_rows_are_returned(tmp_path, backend, family):
    model = load_model(tiny_model(tmp_path, family), backend)
    (whole,) = logits_of(model, [PROMPT[:8]])
    caches = caches_for(model, 1)

    def step(positions, rows):
        def ints(values):
            return torch.tensor(values, dtype=torch.int32)

        places = ints(positions), ints([0] * 4), ints([0, 4]), *[ints([[0, 0]])] * 3
        batch = ForwardBatch(*places, tokens=ints(PROMPT)[positions], output_rows=ints(rows))
        return model.logits(model.forward(batch, caches))

    assert step([0, 1, 2, 3], []).shape == (0, model.info.vocab_size)
    assert torch.equal(step([4, 5, 6, 7], [1, 3]), whole[[5, 7]])
