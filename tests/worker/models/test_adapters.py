"""LoRA adapters, merged at load, against peft running them unmerged."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker import sources
from batchmill.worker.checkpoint.merging import Factors, Held, LowRank
from batchmill.worker.errors import ModelError
from batchmill.worker.loader.load import load_model
from batchmill.worker.models.config import read_config
from batchmill.worker.tokenizing.chat_template import ChatTemplates
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.adapters import edit_adapter, plain_adapter, tiny_adapter
from testkit.forward import logits_of, random_tokens
from testkit.models import CHAT_TEMPLATE, FAMILIES, WRAPPERS, edit_config, tiny_model
from testkit.quantizers import FORMATS, quantize_model

PROMPT = [3, 7, *random_tokens(20)]
TIED = {"tie_word_embeddings": True}
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ONLY_Q = {"target_modules": ["q_proj"]}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
PATTERNS = {
    "rank_pattern": {"q_proj": 6, r"^model\.layers\.1\.mlp\.up_proj": 1},
    "alpha_pattern": {"layers.0.self_attn.v_proj": 11, "proj": 99},
}
KINDS = {  # the family, the base's settings, and the adapter's
    "rslora-patterns": ("llama", {}, {"use_rslora": True} | PATTERNS),
    "pickle": ("llama", {}, {"as_pickle": True}),
    "bfloat16-base": (
        "llama",
        {"torch_dtype": "bfloat16"},
        {"target_modules": ["v_proj", "up_proj"]},
    ),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "biases": ("qwen2", {}, ONLY_Q | {"bias": "all"}),
    "lora-bias": ("qwen2", {}, {"lora_bias": True}),
    "ends": ("llama", {}, ENDS),
    "tied-ends": ("llama", TIED, ENDS),
    "tied-head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "kept-tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "scaled-embeddings": ("gemma3", TIED | {"wrapped": True}, ENDS),
    "saved-modules": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm", "norm"]}),
    "saved-half-of-tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "added-tokens": ("llama", TIED, {"tokens": 300}),
    "added-and-saved": (
        "llama",
        {},
        {"tokens": 270, "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "added-to-half-of-tied": ("llama", TIED, {"tokens": 300, "modules_to_save": ["lm_head"]}),
    "added-and-trainable": ("llama", TIED, {"tokens": 300, "trainable_token_indices": [3, 299]}),
    "trainable-tokens": ("llama", TIED, {"trainable_token_indices": [7, 3]}),
    "stacks-on-single-experts": ("qwen3_5_moe", {"wrapped": True}, ONLY_Q | STACKS),
    "stacks-on-stacks": ("granitemoe", {}, ONLY_Q | STACKS),
    "transposed-stacks": ("gpt_oss", {}, ONLY_Q | STACKS),
}
QUICK = ("mixtral", "phi3", "qwen3_5", "gemma4")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))


def joined(model, base=None):
    return sources.fetch(str(model), sources.pin_with_base(str(model), base and str(base)))


def assert_matches(tmp_path, backend, expected):
    (merged,) = logits_of(load_model(joined(tmp_path / "adapter"), backend), [PROMPT])
    torch.testing.assert_close(merged, expected, atol=0.002, rtol=0)
    (plain,) = logits_of(load_model(tmp_path / "base", backend), [PROMPT])
    assert (plain[:, :256] - expected[:, :256]).abs().max() > 0.02, "the adapter changes nothing"


def rewrite(adapter, change):
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_matches_peft(kind, tmp_path, cpu):
    family, config, settings = KINDS[kind]
    base = tiny_model(tmp_path / "base", family, **config)
    assert_matches(tmp_path, cpu, tiny_adapter(tmp_path / "adapter", base, PROMPT, **settings))


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_every_linear_layer_of_each_family_matches_peft(family, tmp_path, cpu):
    base = tiny_model(tmp_path / "base", family, wrapped=family in WRAPPERS)
    # peft refuses the output projection of a Mamba layer.
    settings = {"exclude_modules": ["out_proj"]} if family == "nemotron_h" else {}
    assert_matches(tmp_path, cpu, tiny_adapter(tmp_path / "adapter", base, PROMPT, **settings))


@pytest.mark.parametrize(("family", "version"), [("mixtral", "0.18.1"), ("gpt_oss", "0.19.0")])
def test_stacks_as_earlier_releases_of_peft_laid_them_out(family, version, tmp_path, cpu):
    base, adapter = tiny_model(tmp_path / "base", family), tmp_path / "adapter"
    expected = tiny_adapter(adapter, base, PROMPT, **ONLY_Q, **STACKS)

    def swap(tensors):
        for name_a in [name for name in tensors if "experts" in name and "lora_A" in name]:
            a, b = tensors[name_a], tensors[name_b := name_a.replace("lora_A", "lora_B")]
            tensors[name_a] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)
            tensors[name_b] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)

    rewrite(edit_adapter(adapter, peft_version=version), swap)
    assert_matches(tmp_path, cpu, expected)


def test_quantize_rounds_the_merged_weights(tmp_path, cpu):
    base = tiny_model(tmp_path / "base")
    expected = tiny_adapter(tmp_path / "adapter", base, PROMPT)
    model = load_model(joined(tmp_path / "adapter"), cpu, "int8")
    merged, plain = (logits_of(m, [PROMPT])[0] for m in (model, load_model(base, cpu, "int8")))
    assert model.quantization == "int8"
    assert (merged - expected).abs().mean() < 0.1 * (plain - expected).abs().mean()


@pytest.mark.parametrize("is_dora", [False, True])
def test_a_merged_value_depends_on_no_slice_and_on_no_order_of_its_sum(is_dora):
    generator = torch.Generator().manual_seed(0)
    weight, left, right, magnitudes = (
        torch.randn(shape, generator=generator) for shape in [(700, 900), (700, 64), (64, 900), 700]
    )

    def read(rows, columns, ranks=slice(None)):
        factors = Factors(left[:, ranks], right[ranks])
        lengths = magnitudes if is_dora else None
        merged = LowRank(Held("w", weight), "w", torch.float32, lambda _: factors, 0.3, lengths)
        return merged.read("w", rows, columns)

    whole = read(range(700), range(900))
    assert torch.equal(read(range(333, 700), range(450, 900)), whole[333:, 450:])
    assert torch.equal(read(range(5, 6), range(1, 4)), whole[5:6, 1:4])
    assert torch.equal(read(range(700), range(900), torch.randperm(64, generator=generator)), whole)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alora_invocation_tokens": [1, 2]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"use_something_new": True}, "use_something_new"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"r": 0}, "r in adapter_config.json"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "The base /no/such/folder.*--base"),
    ],
)
def test_other_kinds_are_refused_from_their_settings(changes, words, tmp_path):
    adapter = edit_adapter(plain_adapter(tmp_path / "a", tiny_model(tmp_path / "base")), **changes)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(ModelError, match=words):
        sources.preview(str(adapter), None)


def test_bases_that_will_not_do(tmp_path):
    base = tiny_model(tmp_path / "base")
    adapter = plain_adapter(tmp_path / "adapter", base)
    quantized = quantize_model(base, tmp_path, *FORMATS["awq"])[0]
    for wrong, words in [(quantized, r"quantized \(awq\)"), (adapter, "an adapter itself")]:
        with pytest.raises(ModelError, match=words):
            sources.preview(str(adapter), str(wrong))
    edit_config(base, model_type="gpt2")
    with pytest.raises(ModelError, match=r"The base .*'gpt2'"):
        sources.preview(str(adapter), None)


O_PROJ = "base_model.model.model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("base_model.model.score.weight", torch.ones(2, 64), "score.weight fits nothing"),
        (O_PROJ.replace(".0.", ".9.") + ".lora_A.weight", torch.ones(2, 64), "9.*fits nothing"),
        (f"{O_PROJ}.lora_magnitude_vector", torch.ones(64), "magnitude_vector fits nothing"),
        (f"{O_PROJ}.lora_A.weight", torch.ones(2, 32), r"shape \[2, 32\].*\[2, 64\]"),
        (f"{O_PROJ}.lora_A.weight", torch.ones(2, 64, 4), "convolution"),
        (f"{O_PROJ}.lora_B.weight", torch.full((64, 2), torch.nan), "lora_B.weight holds NaN"),
        (f"{O_PROJ}.lora_B.weight", None, "no tensor .*lora_B"),
    ],
)
def test_tensors_that_cannot_be_merged(name, value, words, tmp_path, reference):
    adapter = plain_adapter(tmp_path / "adapter", tiny_model(tmp_path / "base"))
    rewrite(adapter, lambda it: it.pop(name) if value is None else it.update({name: value}))
    with pytest.raises(ModelError, match=words):
        load_model(joined(adapter), reference)


def template_of(folder):
    return ChatTemplates(folder, load_tokenizer(folder)).choose(tools=False).source


def test_the_adapters_own_files_win_and_the_base_lends_the_rest(tmp_path):
    base = tiny_model(tmp_path / "base")
    adapter = plain_adapter(tmp_path / "adapter", base)
    assert template_of(joined(adapter)) == CHAT_TEMPLATE
    (adapter / "chat_template.json").write_text('{"chat_template": "older"}')
    assert template_of(joined(adapter)) == "older"
    (adapter / "chat_template.json").unlink()
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<|im_start|>"}')
    (adapter / "generation_config.json").write_text('{"eos_token_id": 9}')
    folder = joined(adapter)
    assert load_tokenizer(folder).end_ids(read_config(folder).eos_token_ids) == {1, 9}
    assert template_of(folder) == CHAT_TEMPLATE
    (base / "chat_template.jinja").write_text("the base's")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": "its own"}))
    assert template_of(joined(adapter)) == "its own"


def test_a_checkpoint_borrows_a_tokenizer_and_keeps_its_weights(tmp_path, cpu):
    base, checkpoint = tiny_model(tmp_path / "base"), tiny_model(tmp_path / "step-9", seed=1)
    for file in checkpoint.glob("tokenizer*"):
        file.unlink()
    folder = joined(checkpoint, base)
    assert template_of(folder) == CHAT_TEMPLATE
    ours, own = (logits_of(load_model(each, cpu), [PROMPT])[0] for each in (folder, checkpoint))
    assert torch.equal(ours, own)
