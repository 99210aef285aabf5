"""Huge prompts, and how much of them the tokenizer gets to see."""

import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.tokenizing import tokenizer as tokenizers
from testkit.asking import Puppet
from testkit.models import SPECIAL_TOKENS, edit_config, tiny_model
from testkit.vocabularies import with_sentencepiece

CONTEXT = 4096
SIZE = 130_001
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def like_llama_3(folder):
    """It groups digits in threes, and its tokens for a run depend on where the run starts."""
    runs = [(letter * 2**power,) * 2 for letter in "xĠ" for power in range(5)]
    merges = [*runs, ("a", "b"), ("ab", "ab"), ("Ġ", "x"), ("A", "C"), ("G", "T"), ("AC", "GT")]
    merges += [(first, second) for first in "01" for second in "01"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*SPECIAL_TOKENS, *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=[like_llama_3, with_sentencepiece])
def model(request, tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("m"), max_position_embeddings=CONTEXT)
    path = request.param(folder) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_tokens(["-" * 128])  # as in real vocabularies: length alone proves little
    tokenizer.save(str(path))
    return Puppet(edit_config(folder, vocab_size=512))


@pytest.fixture
def seen(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], tokenizers.Tokenizer.encode

    def noting(self, text, *options):
        lengths.append(len(text))
        return encode(self, text, *options)

    monkeypatch.setattr(tokenizers.Tokenizer, "encode", noting)
    return lengths


def drawn(alphabet, count=SIZE):
    return "".join(random.Random(0).choices(alphabet, k=count))


SHORTENED = {
    "prose": drawn(["the ", "cat, ", "naïve\n", "日本語。", "<|im_end|>", "1001 "], SIZE // 4),
    "one letter": "so " + "x" * SIZE,
    "spaces": "a" + " " * SIZE + "x",
    "a pair": "ab" * (SIZE // 2),
    "digits": "pi is " + drawn("01"),
    "a genome": drawn("ACGT"),
}
TOKENIZED_WHOLE = {
    "a run inside a word": drawn("ACGT", 5001) + "x" * SIZE,
    "digits inside a word": "x" * 5001 + drawn("01"),
}


@pytest.mark.parametrize("name", SHORTENED | TOKENIZED_WHOLE)
def test_truncation_gives_the_last_tokens_of_the_whole_text(model, seen, name):
    text = (SHORTENED | TOKENIZED_WHOLE)[name]
    whole = model.tokenizer.encode(text)
    seen.clear()
    assert (
        model.engine_request({"prompt": text, "truncate_prompt_tokens": 100}).prompt == whole[-100:]
    )
    if name in SHORTENED:
        assert max(seen) < SIZE / 2


def test_truncation_to_fit_keeps_a_whole_context(model, seen):
    text = SHORTENED["prose"]
    body = {"prompt": text, "truncate_prompt_tokens": -1, "max_tokens": 6}
    prompt = model.engine_request(body).prompt
    assert sum(seen) < SIZE / 2
    assert prompt == model.tokenizer.encode(text)[-(CONTEXT - 6) :]


@pytest.mark.parametrize("fields", [{}, {"truncate_prompt_tokens": 10**9}], ids=["plain", "no use"])
@pytest.mark.parametrize("chat", [False, True], ids=["completion", "chat"])
def test_a_hopeless_prompt_is_refused_after_a_little_of_it(model, seen, chat, fields):
    text = "the cat " * 125_000
    body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    with pytest.raises(RequestFailed) as caught:
        model.prepare(body | fields)
    assert caught.value.code == "context_length_exceeded"
    assert sum(seen) < len(text) / 20


def test_a_huge_prompt_of_long_tokens_still_fits(model):
    text = "-" * 128 * (CONTEXT - 20)
    assert model.engine_request({"prompt": text}).prompt == model.tokenizer.encode(text)
