"""Encoders through the endpoints, from text to numbers, against sentence-transformers."""

import json
import string
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

from batchmill.worker.sources import fetch, pin
from testkit.pooling import TEXTS, LocalModel, tiny_encoder, write_json, write_modules

LONG = "The rain in another town never stops, they say. " * 70
LETTERS = string.ascii_lowercase[:20]

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def with_tokenizer(folder, architecture):
    """Its tokenizer.json pads and truncates, and splits words unlike the class that it names."""
    from transformers import BertTokenizer, XLMRobertaTokenizer

    tiny_encoder(folder, architecture)
    if architecture.startswith("Bert"):
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        pieces = [*specials, *LETTERS, *(f"##{letter}" for letter in LETTERS), "T", "é", "東", "."]
        vocabulary = {piece: at for at, piece in enumerate(pieces)}
        tokenizer = BertTokenizer(vocabulary, do_lower_case=False, model_max_length=78)
    else:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁the", "in", "東", *LETTERS]
        tokenizer = XLMRobertaTokenizer([(piece, -1.0) for piece in pieces], model_max_length=78)
    tokenizer.save_pretrained(folder)
    backend = tokenizer.backend_tokenizer
    backend.enable_padding(length=20)
    backend.enable_truncation(10)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.save(str(folder / "tokenizer.json"))
    return folder


def assert_embeds_alike(folder, texts):
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    assert_close(LocalModel(folder).embed(texts, truncate_prompt_tokens=-1), oracle.encode(texts))


def assert_scores_alike(folder, texts):
    from sentence_transformers import CrossEncoder

    oracle = CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    model, query = LocalModel(folder), "Does the rain stop?"
    pairs = [*((query, text) for text in texts), (LONG, query), (LONG, LONG + "Or does it?")]
    expected = oracle.predict(pairs)
    assert_close(model.score(pairs, truncate_prompt_tokens=-1), expected)
    ranked = model.ask("rerank", query=query, documents=texts, truncate_prompt_tokens=-1)["results"]
    scores = [result["relevance_score"] for result in ranked]
    assert len(scores) == len(texts) and scores == sorted(scores, reverse=True)
    assert_close(scores, expected[[result["index"] for result in ranked]])


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_an_encoder_embeds_with_and_without_its_files(tmp_path, family):
    folder, texts = with_tokenizer(tmp_path, f"{family}Model"), [*TEXTS, LONG]
    assert_embeds_alike(folder, texts)
    first = {"pooling_mode_cls_token": True, "word_embedding_dimension": 64}
    dense = {"in_features": 64, "out_features": 8, "bias": False}
    write_modules(folder, Pooling=first, Dense=dense, Normalize=None)
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) / 8
    save_file({"linear.weight": weight}, folder / "2_Dense" / "model.safetensors")
    write_json(folder, "sentence_bert_config.json", {"max_seq_length": 30, "do_lower_case": True})
    prompts = {"prompts": {"passage": "In: "}, "default_prompt_name": "passage"}
    assert_embeds_alike(write_json(folder, "config_sentence_transformers.json", prompts), texts)


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_cross_encoder_scores(tmp_path, family):
    assert_scores_alike(with_tokenizer(tmp_path, f"{family}ForSequenceClassification"), TEXTS)


@pytest.mark.parametrize(
    ("sizes", "limits"),
    [((1, 3, 4, 7), range(5, 13)), ((7, 700, 900), (77, 78))],
    ids=["short", "so long that only their starts are tokenized"],
)
def test_a_pair_is_truncated_as_transformers_does(tmp_path, sizes, limits):
    from transformers import AutoTokenizer

    folder = with_tokenizer(tmp_path, "BertForSequenceClassification")
    model, tokenizer = LocalModel(folder), AutoTokenizer.from_pretrained(folder)
    queries, documents = ([f"{letter} " * size for size in sizes] for letter in "ab")
    for limit in limits:
        for query in queries:
            body = {"query": query, "documents": documents, "truncate_prompt_tokens": limit}
            requests = model.prepare("rerank", **body).engine_requests
            expected = tokenizer([query] * len(sizes), documents, truncation=True, max_length=limit)
            assert [request.prompt for request in requests] == expected.input_ids
            starts = [types.index(1) for types in expected.token_type_ids]
            assert [request.second_segment for request in requests] == starts


def test_blanks_are_read_past_but_not_without_end(tmp_path):
    model = LocalModel(with_tokenizer(tmp_path, "BertModel"))
    texts = ["a b", "a" + " " * 50_000 + "b"]
    plain, padded = model.prepare("embeddings", input=texts).prompts
    assert plain.tokens == padded.tokens
    assert "only 0 tokens" in model.refusal("embeddings", input=" " * 3_000_000 + "a").message


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_a_published_encoder_matches_sentence_transformers(name):
    folder = fetch(name, pin(name))
    texts = [*TEXTS, LONG, LONG[:900], "query: how much protein should a female eat", "Москва!"]
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    is_scorer = architecture.endswith("Classification")
    (assert_scores_alike if is_scorer else assert_embeds_alike)(folder, texts)
