"""Encoders agree with transformers, give equal bits in any batch, and share the engine fairly."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_encoder
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.encoder import EncoderModel
from testkit.models import edit_config
from testkit.pooling import tiny_encoder

CLASSES = [
    "BertModel",
    "BertForMaskedLM",
    "BertForSequenceClassification",
    "RobertaModel",
    "XLMRobertaModel",
    "XLMRobertaForSequenceClassification",
]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    tiny_encoder(folder := tmp_path_factory.mktemp("bert"))
    return folder


def start(folder, quantize=None, dtype=None, **machine):
    load = Load(folder, MachineOptions("cpu", **machine), quantize, dtype)
    engine, environment = start_encoder(load)
    assert environment.fallbacks == []
    return engine


def text(length, job="", **more):
    """Token 1 is RoBERTa's padding, which its positions skip."""
    tokens = random.Random(length).choices(range(8), k=length)
    return EngineRequest(tokens, 0, job=job, pooled=True, **more)


def outcomes(engine, requests):
    for key, request in enumerate(requests):
        engine.add(key, request)
    while engine.busy:
        engine.run(engine.plan())
    return [outcome for _, outcome in sorted(engine.take_outcomes())]


def vectors(engine, requests):
    return np.stack([np.frombuffer(done.pooled, "<f4") for done in outcomes(engine, requests)])


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "cpu") for name in CLASSES), ("BertModel", "triton")]
)
def test_each_encoder_matches_transformers(tmp_path, name, backend):
    model = tiny_encoder(tmp_path, name)
    is_bert, scores = name.startswith("Bert"), name.endswith("Classification")
    requests = [text(1), text(78), text(9, second_segment=4 if is_bert else None)]
    found = vectors(start(tmp_path, backend=backend), requests)
    for request, row in zip(requests, found, strict=True):
        types = torch.arange(len(request.prompt)) >= (request.second_segment or 80)
        inputs = {"input_ids": torch.tensor([request.prompt]), "token_type_ids": types.long()[None]}
        with torch.no_grad():
            output = model(**inputs).logits if scores else model.base_model(**inputs)[0].mean(1)
        np.testing.assert_allclose(row, output[0], atol=2e-5)


@pytest.mark.parametrize(
    ("backend", "quantize", "dtype"),
    [
        *(("cpu", None, dtype) for dtype in ("float32", "float16", "bfloat16")),
        *(("cpu", quantize, None) for quantize in ("int8", "int4", "fp8")),
        ("reference", None, None),
    ],
)
def test_a_vector_has_the_same_bits_in_any_batch(bert, backend, quantize, dtype):
    requests = [text(length) for length in (3, 80, 1, 33, 64, 17)]
    together = vectors(start(bert, quantize, dtype, backend=backend, threads=2), requests)
    one_by_one = start(bert, quantize, dtype, backend=backend, threads=1, max_sequences=1)
    assert together.tobytes() == vectors(one_by_one, requests[::-1])[::-1].tobytes()


def test_tensors_with_the_names_of_the_first_berts_load(bert, tmp_path):
    tiny_encoder(tmp_path)
    tensors = load_file(bert / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    assert outcomes(start(tmp_path), [text(9)]) == outcomes(start(bert), [text(9)])


@pytest.mark.parametrize(
    "change",
    [{"hidden_act": "relu"}, {"position_embedding_type": "alibi"}, {"is_decoder": True}],
    ids=str,
)
def test_a_setting_that_is_not_computed_is_refused_by_name(tmp_path, change):
    tiny_encoder(tmp_path)
    with pytest.raises(ModelError, match=next(iter(change))):
        start(edit_config(tmp_path, **change))


def test_bad_requests_and_non_finite_vectors_fail_alone(bert):
    engine = start(bert, tensor_parallel=2)
    good = outcomes(engine, [text(9)])
    engine._model.token_table[49] = 3e38
    bad = [EngineRequest(tokens, 0, pooled=True) for tokens in ([], [50], [-1], [2] * 81, [2, 49])]
    *failures, last = outcomes(engine, [EngineRequest([2], 5), *bad, text(9)])
    assert [failure.code for failure in failures] == [
        *["invalid_request"] * 4,
        "context_length_exceeded",
        "non_finite_logits",
    ]
    assert [last] == good


def test_a_step_that_does_not_fit_is_halved(bert, monkeypatch):
    engine, forward = start(bert), EncoderModel.forward

    def in_little_memory(model, batch):
        if len(batch.tokens) > 40:
            raise MemoryError
        return forward(model, batch)

    requests = [text(30), text(50), text(31), text(5)]
    expected = outcomes(engine, requests)
    monkeypatch.setattr(EncoderModel, "forward", in_little_memory)
    found = outcomes(engine, requests)
    assert found.pop(1).code == "out_of_memory"
    assert found == [expected[0], *expected[2:]]


def test_a_late_job_gets_its_share_at_once_and_a_cancelled_text_is_forgotten(bert):
    engine = start(bert, max_batch_tokens=40)
    for key in range(100):
        engine.add(key, text(10, "large"))
    for _ in range(5):
        engine.run(engine.plan())
    for key in range(100, 110):
        engine.add(key, text(10, "late"))
    engine.cancel(100)
    assert sorted(engine.plan()) == [20, 21, 101, 102]


def test_jobs_get_a_step_by_their_shares(bert):
    engine = start(bert, max_batch_tokens=100)
    for key in range(40):
        engine.add(key, text(10, "normal") if key < 20 else replace(text(10, "high"), share=4))
    assert sum(key >= 20 for key in engine.plan()) == 8
