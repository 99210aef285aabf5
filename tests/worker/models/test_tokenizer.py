import json
import random
from datetime import date

import pytest
from transformers import AutoTokenizer

from batchmill.worker import sources
from batchmill.worker.errors import ModelError
from batchmill.worker.tokenizing.chat_template import (
    ChatTemplate,
    ChatTemplates,
    TemplateRefused,
)
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.models import TOKENS, tiny_model
from testkit.needs import SMALL_MODEL
from testkit.vocabularies import with_hermes_template, with_sentencepiece

TEXTS = [
    "",
    "the cat",
    " the  end\n\n",
    "naïve 日本語 😀\u2028\0",
    "a<|im_end|>b</s> c",
    "it 's .  40",
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'c'"}}]
CALL = {"type": "function", "function": {"name": "météo", "arguments": {"z": 1, "a": "é"}}}
MESSAGES = [
    {"role": "user", "content": " Hi {{ 7*7 }} "},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "12"},
]


def old_llama(folder):
    """Its tokenizer.json puts a space after every special token, which transformers does not."""
    path = with_sentencepiece(tiny_model(folder)) / "tokenizer.json"
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    changes = {"normalizer": normalizer, "pre_tokenizer": None}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    path = folder / "tokenizer_config.json"
    path.write_text(path.read_text().replace("PreTrainedTokenizerFast", "LlamaTokenizer"))
    return folder


MAKERS = {
    "old llama": old_llama,
    "real": lambda _: sources.fetch(SMALL_MODEL, sources.pin(SMALL_MODEL), weights=False),
    "sentencepiece": lambda path: with_sentencepiece(tiny_model(path)),
    "hermes": lambda path: with_hermes_template(tiny_model(path)),
}


@pytest.fixture(scope="module", params=MAKERS)
def pair(request, tmp_path_factory):
    folder = MAKERS[request.param](tmp_path_factory.mktemp("model"))
    return folder, load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("age", [{}, {"added_tokens_decoder": {}}], ids=["old", "new"])
def test_of_two_files_that_name_an_end_token_the_same_wins_as_in_transformers(tmp_path, age):
    path = tiny_model(tmp_path) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | age))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    expected = AutoTokenizer.from_pretrained(tmp_path).eos_token
    assert load_tokenizer(tmp_path).named_tokens["eos_token"] == expected


def test_text_is_encoded_and_decoded_as_transformers_does(pair):
    _, ours, theirs = pair
    assert ours.size == len(theirs)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        for skip in (True, False):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)


def test_a_conversation_is_rendered_as_transformers_does(pair):
    folder, ours, theirs = pair
    variables = {"tools": TOOLS, "enable_thinking": False}
    text = ChatTemplates(folder, ours).choose(True).render(MESSAGES, date.today(), variables)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, **variables)
    assert ours.encode(text, add_special_tokens=False) == expected["input_ids"]


def test_tokens_that_split_characters_decode_as_transformers_does(tmp_path):
    ours, theirs = load_tokenizer(tiny_model(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    ids = random.Random(0).choices(range(TOKENS + 5), k=5000)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_bos_is_never_doubled(tmp_path):
    tokenizer = load_tokenizer(with_sentencepiece(tiny_model(tmp_path)))
    assert tokenizer.encode("the").count(1) == tokenizer.encode("<s>the").count(1) == 1
    assert tokenizer.encode("<s><s>", add_special_tokens=False) == [1, 1]


def test_tokens_listed_only_in_the_settings_are_known(tmp_path):
    listed = {"added_tokens_decoder": {str(TOKENS): {"content": "<|eot|>", "special": True}}}
    (tiny_model(tmp_path) / "tokenizer_config.json").write_text(json.dumps(listed))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode("<|eot|>"), tokenizer.decode([TOKENS])) == ([TOKENS], "")


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_the_models_fault(tmp_path, file):
    (tiny_model(tmp_path) / file).write_text('{"cut')
    with pytest.raises(ModelError, match=file):
        load_tokenizer(tmp_path)


def test_a_model_may_have_a_template_of_its_own_for_tools(tmp_path):
    listed = [{"name": name, "template": name} for name in ("default", "tool_use")]
    (tiny_model(tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": listed})
    )
    tokenizer = load_tokenizer(tmp_path)
    assert ChatTemplates(tmp_path, tokenizer).choose(tools=False).source == "default"
    assert ChatTemplates(tmp_path, tokenizer).choose(tools=True).source == "tool_use"


def test_a_template_sees_the_jobs_date():
    source = "{% generation %}{{ strftime_now('%B %d, %Y %H:%M') }}{% endgeneration %}"
    assert ChatTemplate(source, {}).render([], date(2031, 2, 3), {}) == "February 03, 2031 00:00"


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_is_sandboxed(source):
    with pytest.raises(TemplateRefused, match="unsafe"):
        ChatTemplate(source, {}).render([], date.today(), {})
