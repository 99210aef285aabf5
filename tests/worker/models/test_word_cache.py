"""The word cache and batches never change a text's tokens."""

import random
import threading

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from batchmill.worker.serving.tokenizing import TokenizingQueue
from batchmill.worker.tokenizing import word_cache
from batchmill.worker.tokenizing.encoder import Text
from batchmill.worker.tokenizing.tokenizer import Tokenizer

PIECES = [*"     aaAb12.'/\n\n\r\t\x1c\x85\xa0\u180e\u2003\u0301é日😀", "'s", "<s>", "ab" * 20]
DRAW = random.Random(0)
TEXTS = ["".join(DRAW.choices(PIECES, k=DRAW.randrange(30))) for _ in range(600)]
WHOLE = ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = ByteLevel(add_prefix_space=False)


def split_by(pattern, behavior="isolated"):
    return {"pre_tokenizer": Sequence([Split(Regex(pattern), behavior), WHOLE])}


SAFE = {name: split_by(pattern) for name, pattern in word_cache.SAFE_PATTERNS.items()} | {
    "GPT-2": {},
    "digits": {"pre_tokenizer": Sequence([Digits(individual_digits=True), GPT2])},
    "NFC": {"normalizer": normalizers.NFC()},
    "tokens of spaces": {"added": AddedToken("  ")},
    "text twice": {"post_processor": processors.TemplateProcessing("$A $A")},
    "text around a token": {
        "post_processor": processors.TemplateProcessing("$A </s> $A", special_tokens=[("</s>", 1)])
    },
}
UNSAFE = {
    "no split": {"pre_tokenizer": WHOLE},
    "another pattern": split_by(r"\S+ ?"),
    "another behavior": split_by(word_cache.SAFE_PATTERNS["Qwen2"], "contiguous"),
    "another normalizer": {"normalizer": normalizers.Replace("a b", "b")},
    "a token that takes spaces": {"added": AddedToken("b", rstrip=True)},
    "a token of two words": {"added": AddedToken("a a")},
}


@pytest.fixture(scope="module")
def trained():
    """Its merges reach across spaces, so that a wrong cut shows."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = WHOLE, decoders.ByteLevel()
    options = {"initial_alphabet": ByteLevel.alphabet(), "special_tokens": ["<s>", "</s>"]}
    trainer = trainers.BpeTrainer(vocab_size=800, show_progress=False, **options)
    backend.train_from_iterator(TEXTS, trainer)
    backend.pre_tokenizer = GPT2
    frame = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=frame)
    return backend.to_str()


def build(trained, added=None, **stages):
    backend = tokenizers.Tokenizer.from_str(trained)
    backend.add_tokens([added] if added else [])
    for name, stage in stages.items():
        setattr(backend, name, stage)
    return backend


@pytest.mark.parametrize("name", SAFE | UNSAFE)
def test_tokens_are_the_librarys(trained, name, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 500)
    backend = build(trained, **(SAFE | UNSAFE)[name])
    assert word_cache.keeps_words_apart(backend) == (name in SAFE)
    encoder = Tokenizer(backend, {}).encoder
    texts = [Text(text, index % 2 == 0) for index, text in enumerate(TEXTS)]
    expected = [backend.encode(text, add_special_tokens=adds).ids for text, adds in texts]
    assert list(map(encoder.encode, texts)) == expected
    waits = [encoder.start(texts[:300]), encoder.start(texts[300:])]
    assert [ids for wait in waits for ids in wait()] == expected


def test_only_new_words_reach_the_library_and_few_are_kept(trained, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 8)
    tokenizer = Tokenizer(build(trained), {})
    cache = word_cache.WordCache(tokenizer.token_bytes, tokenizer.size)

    def query_of(text):
        lookup = cache.look_up(text)
        assert cache.complete(lookup, tokenizer.encode(lookup.query, False))
        return lookup.query

    long = "x" * 40
    assert query_of(f"A cat sat {long}") == f"A cat sat {long}"
    assert query_of(f"The cat never sat {long}") == f"The never {long}"
    for number in range(20):
        query_of(f"A {number}")
    assert query_of("A cat 3 19") == "A 3"


def test_a_batch_that_cannot_start_loses_no_request(trained, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    handed_on = {}
    queue = TokenizingQueue(Tokenizer(build(trained), {}).encoder, handed_on.__setitem__)
    for key, text in enumerate(TEXTS):
        queue.add(key, [Text(text, True)])
    queue.flush()
    assert list(handed_on) == list(range(len(TEXTS)))
