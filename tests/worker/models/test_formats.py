"""Each quantized format, against transformers holding the values that the files stand for."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.kernels.ops.linear import Projection
from batchmill.kernels.weights import Encoding
from batchmill.worker.loader.load import load_model
from testkit.forward import logits_of, random_tokens, transformers_logits
from testkit.models import edit_config, tiny_model
from testkit.quantizers import FORMATS, quantize_model, quip

PROMPT = random_tokens(40)
SIZES = {"intermediate_size": 576}  # 9 x 64: QuIP# rotates it in two steps, by a stored matrix
MIXTURES = [
    ("mixtral", "awq"),
    ("mixtral", "gptq-own-orders"),
    ("mixtral", "gptq-overrides"),
    ("mixtral", "quip"),
    ("qwen2_moe", "gptq-act-order"),
    ("qwen2_moe", "ct-w8a8"),
    ("qwen3_moe", "fp8-block"),
    ("qwen3_moe", "ct-w4a16-asym"),
    ("granitemoe", "ct-fp8"),
    ("granitemoe", "ct-w4a16"),
    ("qwen3_moe", "modelopt-mixed"),
    ("mixtral", "ct-mxfp4"),
]


def quantized(tmp_path, family, name, **options):
    source = tiny_model(tmp_path / "source", family, **SIZES)
    return quantize_model(source, tmp_path, *FORMATS[name], **options)


def assert_matches(folder, plain, backend):
    (logits,) = logits_of(load_model(folder, backend), [PROMPT])
    torch.testing.assert_close(logits, transformers_logits(plain, PROMPT), atol=3e-4, rtol=0)


@pytest.mark.parametrize(("family", "name"), [*(("qwen2", name) for name in FORMATS), *MIXTURES])
def test_each_format_gives_the_values_it_stands_for(tmp_path, backend, family, name):
    assert_matches(*quantized(tmp_path, family, name), backend)


@pytest.mark.parametrize(("family", "name"), [*MIXTURES, ("qwen2", "quip")])
def test_bits_do_not_depend_on_the_batch_or_the_chunks(tmp_path, backend, family, name):
    model = load_model(quantized(tmp_path, family, name)[0], backend)
    (alone,) = logits_of(model, [PROMPT])
    crowd = [random_tokens(23, seed=1), PROMPT, random_tokens(50, seed=2)]
    assert torch.equal(logits_of(model, crowd)[1], alone)
    assert torch.equal(logits_of(model, crowd, chunk=13)[1], alone)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen2_moe", "awq"),
        ("qwen3", "gptq-own-orders"),
        ("granitemoe", "ct-fp8"),
        ("llama", "quip"),
        ("mixtral", "modelopt-nvfp4"),
    ],
)
def test_whole_models_run_on_the_triton_kernels(tmp_path, triton, family, name):
    source = tiny_model(tmp_path / "source", family, num_hidden_layers=1)
    assert_matches(*quantize_model(source, tmp_path, *FORMATS[name]), triton)


def test_a_block_structure_may_be_spelt_as_text(tmp_path, backend):
    folder, plain = quantized(tmp_path, "llama", "ct-fp8-block")
    config = folder / "config.json"
    text = json.dumps(json.loads(config.read_text()))
    assert "[16, 32]" in text
    config.write_text(text.replace("[16, 32]", '"16x32"'))
    assert_matches(folder, plain, backend)


def test_a_quantized_head_loads(tmp_path, backend):
    folder, plain = quantized(tmp_path, "llama", "gptq-4", head=True)
    assert "lm_head.qweight" in load_file(folder / "model.safetensors")
    assert_matches(folder, plain, backend)


def test_quip_without_stored_rotations_pads_to_a_power_of_two(tmp_path, backend):
    source = tiny_model(tmp_path / "source", intermediate_size=130)
    settings = FORMATS["quip"][0] | {"use_rand": False}
    folders = quantize_model(source, tmp_path, settings, partial(quip, use_rand=False))
    assert_matches(*folders, backend)


def test_an_old_autogptq_folder_loads(tmp_path, reference):
    """Its settings are apart, its file has its own name, and every layer has a bias of zeros."""
    folder, plain = quantized(tmp_path, "mixtral", "gptq-4")
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros(tensors[name].shape[1])
    save_file(tensors, folder / "gptq_model-4bit-32g.safetensors")
    (folder / "model.safetensors").unlink()
    assert_matches(folder, plain, reference)


def test_an_old_autoawq_folder_loads(tmp_path, reference):
    folder, plain = quantized(tmp_path, "llama", "awq")
    edit_config(folder, quantization_config=None)
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 32}))
    assert_matches(folder, plain, reference)


def test_modelopts_settings_may_be_in_a_file_of_their_own(tmp_path, reference):
    folder, plain = quantized(tmp_path, "llama", "modelopt-nvfp4")
    edit_config(folder, quantization_config=None)
    settings = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_matches(folder, plain, reference)
    assert load_model(folder, reference).quantization == "modelopt-nvfp4"


def test_a_model_with_only_its_kv_cache_quantized_is_a_float_model(tmp_path, reference):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tiny_model(tmp_path) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert load_model(tmp_path, reference, "int8").quantization == "int8"


def projections_of(folder, backend, quantize=None):
    made, make = [], backend.make
    backend.make = lambda spec: made.append(spec) or make(spec)
    model = load_model(folder, backend, quantize)
    return model, [spec for spec in made if isinstance(spec, Projection)]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("gptq-4", "int4-g32"),
        ("gptq-act-order", "int4-g32-asym-reordered"),
        ("awq", "int4-g32-asym"),
        ("ct-w8a8", "int8"),
        ("fp8", "fp8"),
        ("modelopt-nvfp4", "fp4-g16"),
        ("ct-mxfp4", "fp4-g32"),
    ],
)
def test_a_layer_is_four_packed_matrices(tmp_path, reference, name, format):
    _, (head, *layers) = projections_of(quantized(tmp_path, "qwen2", name)[0], reference)
    assert head.weight.encoding is Encoding.FLOAT
    assert [str(projection.weight.format) for projection in layers] == [format] * 8


@pytest.mark.parametrize(("scheme", "bits", "bound"), [("int8", 8, 0.05), ("int4", 4, 0.6)])
def test_quantizing_at_load_spares_routers_and_gives_the_head_8_bits(
    tmp_path, reference, scheme, bits, bound
):
    folder = tiny_model(tmp_path, "qwen2_moe")
    model, (head, *layers) = projections_of(folder, reference, scheme)
    assert (model.quantization, head.weight.bits) == (scheme, 8)
    kinds = {(projection.full_precision, projection.weight.bits) for projection in layers}
    assert kinds == {(True, 32), (False, bits)}
    errors = logits_of(model, [PROMPT])[0] - transformers_logits(folder, PROMPT)
    assert 0 < errors.abs().median() < bound  # the logits' own spread is 2
