"""What is read from sentence-transformers' files, and what is refused."""

import pytest

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models.pooling import read_pooling
from testkit.pooling import write_json, write_modules

MEAN = {"pooling_mode": "mean"}
DENSE = {"in_features": 8, "out_features": 4}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}
IDENTITY = "torch.nn.modules.linear.Identity"


def read(folder, **config):
    config = Fields("config.json", {"hidden_size": 8, **config})
    return read_pooling(folder, config, 512, is_encoder=True)


def test_an_encoder_without_them_is_averaged_up_to_its_tokenizers_length(tmp_path):
    pooling = read(tmp_path)
    assert (pooling.mode, pooling.normalize, pooling.max_length) == ("mean", False, 512)
    for stated, length in [(128, 128), (1e30, 512), (10**30, 512), ("long", 512)]:
        write_json(tmp_path, "tokenizer_config.json", {"model_max_length": stated})
        assert read(tmp_path).max_length == length


def test_a_classifier_has_a_sigmoid_unless_it_says_otherwise(tmp_path):
    assert read(tmp_path, **CLASSIFIER).sigmoid
    assert not read(tmp_path, **CLASSIFIER, sbert_ce_default_activation_function=IDENTITY).sigmoid
    assert not read(
        tmp_path, **CLASSIFIER, sentence_transformers={"activation_fn": IDENTITY}
    ).sigmoid
    with pytest.raises(ModelError, match="has 2 labels"):
        read(tmp_path, **CLASSIFIER | {"id2label": None})


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        ({"Pooling": {"pooling_mode_max_tokens": True}}, "mode 'max'"),
        ({"Pooling": {"pooling_mode": ["cls", "mean"]}}, "mode 'cls and mean'"),
        ({"Pooling": None}, "1_Pooling/config.json is missing"),
        ({"Pooling": MEAN, "LayerNorm": None}, "LayerNorm"),
        ({"Pooling": MEAN, "Normalize": None, "Dense": DENSE}, "Normalize, Dense"),
        ({"Pooling": MEAN, "Dense": DENSE | {"in_features": 9}}, "takes 9 numbers"),
        ({"Pooling": MEAN, "Dense": DENSE | {"activation_function": "torch.nn.GELU"}}, "GELU"),
        ({"Pooling": MEAN, "Dense": DENSE | {"use_residual": True}}, "use_residual"),
    ],
)
def test_what_would_change_the_vectors_is_refused_by_name(tmp_path, modules, words):
    with pytest.raises(ModelError, match=words):
        read(write_modules(tmp_path, **modules))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"transformer_task": "fill-mask"}, "transformer_task"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ({"tokenizer_args": {"do_lower_case": True}}, "do_lower_case"),
        ({"config_kwargs": {"num_hidden_layers": 3}}, "num_hidden_layers"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
    ],
)
def test_arguments_for_transformers_are_refused_by_name(tmp_path, settings, words):
    write_json(write_modules(tmp_path, Pooling=MEAN), "sentence_bert_config.json", settings)
    with pytest.raises(ModelError, match=words):
        read(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_args": {"model_max_length": 40, "padding_side": "left"}},
        {"processing_kwargs": {"text": {"max_length": 40}}},
    ],
)
def test_a_length_among_them_wins(tmp_path, settings):
    write_modules(tmp_path, Pooling=MEAN)
    write_json(tmp_path, "sentence_bert_config.json", {"max_seq_length": 90, **settings})
    assert read(tmp_path).max_length == 40


@pytest.mark.parametrize(
    "listed", [{}, [1], [{"type": "sentence_transformers.models.Pooling", "path": "../other"}]]
)
def test_a_malformed_list_of_modules_is_refused(tmp_path, listed):
    with pytest.raises(ModelError, match=r"modules\.json"):
        read(write_json(tmp_path, "modules.json", listed))
