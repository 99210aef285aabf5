"""Tensor parallelism, with a thread for each rank."""

import pytest
import torch

from batchmill.worker import sources
from batchmill.worker.checkpoint.containers import Safetensors
from batchmill.worker.errors import ImpossibleSplit
from batchmill.worker.layers.parallel import Rank
from batchmill.worker.loader.load import load_model
from testkit.adapters import tiny_adapter
from testkit.forward import logits_of, random_tokens
from testkit.models import FAMILIES, GEMMA_4_EXPERTS, tiny_model
from testkit.quantizers import FORMATS, quantize_model
from testkit.ranks import load_ranks, run_ranks

PROMPT = random_tokens(20)
SPLITS = [
    *((family, None, 2) for family in FAMILIES),
    *(("qwen2", name, 4) for name in FORMATS if "quip" not in name),
    ("granitemoe", "ct-w4a16-act-order", 2),
    ("mixtral", "awq", 4),
    ("mixtral", "gptq-own-orders", 2),
    ("qwen2_moe", "gptq-act-order", 2),
    ("qwen3_moe", "fp8-block", 4),
]


def model_in(tmp_path, family, name, **changes):
    source = tiny_model(tmp_path / "source", family, **changes)
    return quantize_model(source, tmp_path, *FORMATS[name])[0] if name else source


def assert_split_matches(folder, backend, count):
    (whole,) = logits_of(load_model(folder, backend), [PROMPT])
    split = run_ranks(load_ranks(folder, backend, count), [PROMPT])
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "name", "count"), SPLITS)
def test_ranks_match_one_within_rounding(tmp_path, reference, family, name, count):
    assert_split_matches(model_in(tmp_path, family, name), reference, count)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo2", {}),  # its norm of all the keys spans ranks, of which two hold each head
        ("qwen3_next", {}),
        ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True}),
        ("gemma4", GEMMA_4_EXPERTS),
        ("gpt_oss", {}),
    ],
)
def test_more_ranks_than_kv_heads_or_groups(tmp_path, cpu, family, changes):
    assert_split_matches(tiny_model(tmp_path, family, **changes), cpu, 4)


def test_a_bias_is_added_once(tmp_path, reference):
    assert_split_matches(tiny_model(tmp_path, attention_bias=True, mlp_bias=True), reference, 2)


@pytest.mark.parametrize("name", ["awq", "gptq-4-v2", "ct-w4a16-asym"])
def test_a_share_may_end_inside_a_packed_word(tmp_path, reference, name):
    assert_split_matches(model_in(tmp_path, "llama", name, intermediate_size=104), reference, 4)


def test_bits_do_not_depend_on_the_batch(tmp_path, reference):
    models = load_ranks(model_in(tmp_path, "mixtral", "awq"), reference, 4)
    crowd = [random_tokens(33, seed=1), PROMPT]
    assert torch.equal(run_ranks(models, [PROMPT]), run_ranks(models, crowd))


@pytest.mark.parametrize("name", [None, "awq", "gptq-4", "ct-w4a16"])
def test_a_rank_reads_only_its_share_of_each_matrix(tmp_path, reference, monkeypatch, name):
    folder = model_in(tmp_path, "mixtral", name, hidden_size=128, num_key_value_heads=4)
    shares, read = [], Safetensors.read

    def counting(self, tensor, rows, columns):
        part = read(self, tensor, rows, columns)
        if tensor.endswith(("weight", "packed")) and ("_proj" in tensor or "experts" in tensor):
            shares.append(part.numel() / torch.Size(self.entries[tensor].shape).numel())
        return part

    monkeypatch.setattr(Safetensors, "read", counting)
    load_model(folder, reference, rank=Rank(2, 4, gather=None))
    assert shares == [0.25] * 2 * (4 + 3 * 4)


def test_an_impossible_split_names_the_sizes_that_work(tmp_path, reference):
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 96}
    folder = tiny_model(tmp_path, intermediate_size=90, **sizes)
    with pytest.raises(ImpossibleSplit, match=r"over 2 devices.*one of: 1, 3, 6\."):
        load_model(folder, reference, rank=Rank(0, 2, gather=None))
    assert_split_matches(folder, reference, 6)


def test_quip_cannot_be_split(tmp_path, reference):
    with pytest.raises(ImpossibleSplit, match="--tensor-parallel to 1"):
        load_model(model_in(tmp_path, "llama", "quip"), reference, rank=Rank(0, 2, gather=None))


@pytest.mark.parametrize(("family", "settings"), [("phi3", {"use_dora": True}), ("mixtral", {})])
def test_an_adapter_is_merged_into_each_ranks_slice(family, settings, tmp_path, cpu, monkeypatch):
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    base, adapter = tiny_model(tmp_path / "base", family), str(tmp_path / "adapter")
    expected = tiny_adapter(adapter, base, PROMPT, **settings)
    ranks = load_ranks(sources.fetch(adapter, sources.pin_with_base(adapter)), cpu, 2)
    torch.testing.assert_close(run_ranks(ranks, [PROMPT]), expected, atol=0.002, rtol=0)
