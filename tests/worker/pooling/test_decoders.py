"""Decoders that embed or rerank, against sentence-transformers and transformers."""

import base64
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from batchmill.worker.engine.request import RequestFailed
from testkit.models import edit_config, tiny_model
from testkit.pooling import (
    TEXTS,
    LocalModel,
    tiny_embedder,
    tiny_reranker,
    write_json,
    write_modules,
)

LONG = "the rain in another town " * 60
PAIRS = [("Where is the fox?", text) for text in TEXTS]
PAIR_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}<|im_end|>Relevant?"
)
ONLY_CHATS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return LocalModel(tiny_embedder(tmp_path_factory.mktemp("embedder")))


@pytest.fixture(scope="module")
def oracle(embedder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(embedder.folder), device="cpu")


def test_embeddings_match_sentence_transformers(embedder, oracle):
    texts = [*TEXTS, LONG]
    assert_close(embedder.embed(texts, truncate_prompt_tokens=-1), oracle.encode(texts))
    assert_close(embedder.embed(TEXTS, prompt_name="query"), oracle.encode_query(TEXTS))
    shortened = oracle.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert_close(embedder.embed(TEXTS, dimensions=8), shortened)


def test_the_newest_layout_with_a_dense_layer_and_a_template_matches_too(tmp_path):
    from sentence_transformers import SentenceTransformer

    old = tiny_embedder(tmp_path / "old", architecture="Qwen3Model", dense=True)
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": text, "message": text | {"format": "flat"}}
    settings = {"modality_config": modalities, "module_output_name": "token_embeddings"}
    write_json(old, "sentence_bert_config.json", settings)
    oracle = SentenceTransformer(
        str(old), device="cpu", default_prompt_name="query", truncate_dim=9
    )
    oracle.max_seq_length = 250
    oracle.save(str(tmp_path / "new"), create_model_card=False)
    texts = [*TEXTS, LONG]
    model = LocalModel(tmp_path / "new")
    assert_close(model.embed(texts, truncate_prompt_tokens=-1), oracle.encode(texts))
    normalized = oracle.encode(TEXTS, normalize_embeddings=True)
    assert_close(model.embed(TEXTS, normalize=True), normalized)


def test_an_embedding_model_scores_by_cosine(embedder, oracle):
    query, *documents = oracle.encode(["Where is the fox?", *TEXTS])
    cosines = np.array(documents) @ query
    assert_close(embedder.score(PAIRS), cosines)
    results = embedder.ask("rerank", query=PAIRS[0][0], documents=TEXTS, top_n=3)["results"]
    assert [result["index"] for result in results] == np.argsort(-cosines)[:3].tolist()
    assert all(result["document"] == {"text": TEXTS[result["index"]]} for result in results)


def test_a_vector_has_the_same_bits_alone_in_chunks_from_the_cache_and_in_any_form(embedder):
    texts = [LONG[:90] + text[:40] for text in TEXTS]
    chunked = LocalModel(embedder.folder, max_batch_tokens=17, overlap=True, threads=2)
    together = chunked.ask("embeddings", input=texts, encoding_format="base64")
    assert together["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    for text, entry in zip(texts, together["data"], strict=True):
        (prompt,) = embedder.prepare("embeddings", input=text).prompts
        for given in (text, prompt.tokens):
            assert embedder.embed(given).tobytes() == base64.b64decode(entry["embedding"])


@pytest.mark.parametrize("classifier", [False, True])
def test_a_reranker_saved_by_sentence_transformers_matches_it(tmp_path, classifier):
    from sentence_transformers import CrossEncoder

    folder = tiny_reranker(tmp_path / "bare", PAIR_TEMPLATE, classifier)
    oracle = CrossEncoder(str(folder), device="cpu", max_length=250)
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    model, pairs = LocalModel(tmp_path / "saved"), [*PAIRS, ("Rain?", LONG)]
    scores = model.score(pairs, truncate_prompt_tokens=-1)
    assert_close(scores, oracle.predict(pairs))
    too_long = {"query": LONG, "documents": TEXTS[:2]}
    assert "'documents[0]' with its query comes" in model.refusal("rerank", **too_long).message
    assert "no room" in model.refusal("rerank", **too_long, truncate_prompt_tokens=-1).message
    assert scores[1] == model.score([pairs[1]])[0]
    logits = oracle.predict(PAIRS, prompt="Be strict.", activation_fn=torch.nn.Identity())
    assert_close(model.score(PAIRS, instruction="Be strict.", use_activation=False), logits)


def test_the_first_qwen3_reranker_scores_as_its_model_card_does(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tiny_reranker(tmp_path, ONLY_CHATS)
    query = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        "answer the query\n<Query>: Fox?\n"
    )
    document = f"<Document>: {TEXTS[0]}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        ids = tokenizer(query + document, return_tensors="pt").input_ids
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()
    model = LocalModel(folder)
    assert_close(model.score([("Fox?", TEXTS[0]), (query, document)]), [expected] * 2)
    assert model.ask("completions", prompt="a", max_tokens=2, ignore_eos=True)["choices"]


def test_a_causal_model_that_declares_pooling_generates_too_in_the_same_step(embedder, tmp_path):
    model = LocalModel(tiny_embedder(tmp_path, head=True))
    text = {"max_tokens": 3, "ignore_eos": True, "temperature": 0, "logprobs": 1}
    lines = [
        ("embeddings", {"input": TEXTS[0]}),
        ("completions", {"prompt": "Rain", "echo": True, **text}),
        ("completions", {"prompt": "Is it?", "labels": ["a", "b"]}),
        ("embeddings", {"input": TEXTS[1]}),
        ("completions", {"prompt": "A hen", **text}),
    ]
    answers = model.ask_together([model.prepare(url, **body) for url, body in lines])
    (tmp_path / "modules.json").unlink()
    for (url, body), answer in zip(lines, answers, strict=True):
        alone, key = (embedder, "data") if "input" in body else (LocalModel(tmp_path), "choices")
        assert answer[key] == alone.ask(url, **body)[key]


def test_tied_embeddings_are_no_head_for_a_bare_decoder(tmp_path):
    model = LocalModel(edit_config(tiny_embedder(tmp_path), tie_word_embeddings=True))
    with pytest.raises(RequestFailed, match="saved without a head"):
        model.ask("completions", prompt="a", max_tokens=1)


def test_a_vector_that_is_not_finite_fails(tmp_path):
    folder = tiny_embedder(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["norm.weight"][:] = 3e38
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(RequestFailed, match="NaN or infinite"):
        LocalModel(folder).embed("fox")


def test_a_model_says_what_it_can_do(embedder, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(RequestFailed, match="saved without a head"):
        embedder.ask("chat/completions", **chat, max_tokens=1)
    bare = LocalModel(tiny_embedder(tmp_path / "bare", architecture="Qwen3Model"))
    assert "pass --embed" in bare.refusal("responses", input="a").message
    classifier = LocalModel(tiny_reranker(tmp_path / "classifier", None, classifier=True))
    assert "scores pairs" in classifier.refusal("embeddings", input="a").message
    llama = tiny_model(tmp_path / "llama")
    for endpoint, body in [
        ("embeddings", {"input": "a"}),
        ("score", {"queries": "a", "items": "b"}),
    ]:
        failure = LocalModel(llama).refusal(endpoint, **body)
        assert "generates text" in failure.message and failure.param == "model"
    averaging = LocalModel(write_modules(llama, Pooling={"pooling_mode": "mean"}))
    assert "mode 'mean'" in averaging.refusal("embeddings", input="a").message
    assert averaging.prepare("chat/completions", **chat).engine_requests


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({"input": ["a", "x" * 200]}, "context_length_exceeded", "'input[1]' comes to 201 tokens"),
        ({"input": "x" * 10**7}, "context_length_exceeded", "over 328 tokens"),
        ({"input": [[5], [288]]}, "invalid_request", "token id 288"),
        ({"input": "a", "dimensions": 65}, "invalid_request", "vectors have 64"),
        ({"input": "a", "prompt_name": "passage"}, "invalid_request", "['query', 'document']"),
        ({"input": "ab", "truncate_prompt_tokens": 1}, "context_length_exceeded", "no room"),
        (
            {"input": "ab", "prompt_name": "query", "truncate_prompt_tokens": 9},
            *("context_length_exceeded", "no room for 'input'"),
        ),
        ({"input": "", "add_special_tokens": False}, "invalid_request", "is empty"),
    ],
)
def test_a_request_that_does_not_suit_the_model_fails_with_the_cause(embedder, body, code, words):
    failure = embedder.refusal("embeddings", **body)
    assert failure.code == code and words in failure.message


def test_truncated_token_ids_keep_their_last_special_token(embedder):
    body = {"input": [[5, 6, 7, 8, 0], [5, 6, 7, 8]], "truncate_prompt_tokens": 3}
    prompts = embedder.prepare("embeddings", **body).prompts
    assert [prompt.tokens for prompt in prompts] == [[5, 6, 0], [5, 6, 7]]
