"""Each source brings sentence-transformers' files, and a revision covers them."""

import shutil

import pytest

from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.models.config import read_config
from batchmill.worker.sources import fetch, pin, pin_with_base
from testkit.models import edit_config, tiny_model
from testkit.pooling import tiny_embedder, write_json, write_modules

DECIDING = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
]


@pytest.fixture
def model(tmp_path):
    folder = tiny_embedder(tmp_path / "model", "llama", "LlamaModel", dense=True)
    return write_json(folder, "onnx/config.json", {})


@pytest.fixture(params=["folder", "s3"])
def publish(request):
    """Gives the name under which a folder's files now are."""
    if request.param == "folder":
        return str
    s3, store = request.getfixturevalue("s3"), request.getfixturevalue("s3_store")

    def upload(folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            s3.put(f"{store}/model/{path.relative_to(folder)}", path.read_bytes())
        return f"{store}/model"

    return upload


def assert_whole(fetched, model):
    assert all((fetched / name).read_bytes() == (model / name).read_bytes() for name in DECIDING)
    assert fetched == model or not (fetched / "onnx").exists()


def test_a_revision_covers_each_file_that_decides_a_vector_and_no_other(model, publish):
    name = publish(model)
    revisions = [pin(name)]
    assert_whole(fetch(name, revisions[0]), model)
    assert pin(publish(write_json(model, "onnx/config.json", {"a": 1}))) == revisions[0]
    for file in DECIDING:
        (model / file).write_bytes((model / file).read_bytes() + b" ")
        revisions.append(pin(publish(model)))
    assert len(set(revisions)) == len(revisions)
    with pytest.raises(ModelError, match="has changed"):
        fetch(name, revisions[1])


def test_a_causal_model_that_was_pinned_without_those_files_still_loads(tmp_path, publish):
    model = edit_config(tiny_model(tmp_path / "model"), architectures=["LlamaForCausalLM"])
    earlier = pin(publish(model))
    name = publish(write_modules(model, Pooling={"pooling_mode": "lasttoken"}))
    assert read_config(fetch(name, pin(name))).pools
    assert read_config(fetch(name, earlier)).generates
    write_modules(model, LogitScore={"true_token_id": 5, "false_token_id": 6})
    write_json(model, "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    name = publish(model)
    assert read_config(fetch(name, pin(name))).pooling.answer_tokens == (5, 6)
    assert read_config(fetch(name, earlier)).generates


def test_a_model_that_borrows_a_tokenizer_keeps_them(model, tmp_path):
    revision = pin_with_base(str(model), str(tiny_model(tmp_path / "base")))
    assert_whole(fetch(str(model), revision), model)


def test_the_hub_gives_them_and_a_cache_without_them_is_not_enough(hub, model):
    commit = hub.publish("someone/tiny", model)
    fetched = fetch("someone/tiny", pin("someone/tiny"))
    assert_whole(fetched, model)
    hub.status = 503
    assert fetch("someone/tiny", pin("someone/tiny")) == fetched
    (fetched / "modules.json").unlink()  # as transformers would have left it
    shutil.rmtree(fetched / "1_Pooling")
    with pytest.raises(ModelUnavailable):
        fetch("someone/tiny", commit)
