"""The text that is scored for each label, and the requests that cannot have labels."""

import pytest
from tokenizers import Tokenizer, normalizers

from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.worker.engine.request import RequestFailed
from testkit.asking import HELLO, Puppet, request_for
from testkit.models import tiny_model
from testkit.replying import DIALECTS, with_dialect

LABELS = {"labels": ["yes", "no"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}


def scored_texts(puppet, body):
    requests = puppet.prepare(LABELS | body).engine_requests
    return sorted(puppet.tokenizer.decode(it.prompt, skip_special_tokens=False) for it in requests)


def begun(text):
    messages = [*HELLO["messages"], {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True}


@pytest.mark.parametrize(
    ("dialect", "body", "end"),
    [
        ("hermes", HELLO, "assistant\n<think>\n\n</think>\n\n"),
        ("hermes", begun("<think>Hm"), "assistant\n<think>Hm</think>"),
        ("hermes", begun("Answer:"), "assistant\nAnswer: "),
        ("xml", HELLO, "assistant\n<think>\n\n</think>\n\n"),
        ("gemma", HELLO, "assistant\n<|channel>thought\n<channel|>"),
        ("harmony", HELLO, "Hello<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("mistral", HELLO, "assistant\n"),
    ],
)
def test_labels_are_scored_as_the_answer_and_never_as_reasoning(tmp_path, dialect, body, end):
    puppet = Puppet(with_dialect(tiny_model(tmp_path), DIALECTS[dialect]))
    no, yes = scored_texts(puppet, body)
    assert no.endswith(end + "no") and yes.endswith(end + "yes")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Answer:", "Answer: no"),
        ("Answer: ", "Answer: no"),
        ("Answer (", "Answer (no"),
        ("答案是", "答案是no"),
        ("Q<|im_start|>", "Q<|im_start|>no"),
        (" ", " no"),
    ],
)
def test_a_label_follows_plain_text_as_a_word_would(plain, prompt, text):
    assert scored_texts(plain, {"prompt": prompt})[0] == text


def test_token_ids_are_kept_even_if_their_text_would_get_others(plain):
    spelt = [plain.tokenizer.encode(letter)[0] for letter in "is the"]
    for request in plain.prepare({"prompt": spelt, "labels": ["a", "b"]}).engine_requests:
        assert request.prompt[: len(spelt)] == spelt


def test_the_longest_label_decides_what_fits(plain):
    body = {"prompt": "x" * 507 + "\n", "labels": ["y", "zzzz"], "max_tokens": 100}
    assert max(len(it.prompt) for it in plain.prepare(body).engine_requests) == 512
    body["prompt"] = "w" + body["prompt"]
    with pytest.raises(RequestFailed, match="509 tokens and the longest label needs 4"):
        plain.prepare(body)
    cut = scored_texts(plain, body | {"truncate_prompt_tokens": -1})
    assert cut == ["x" * 507 + "\ny", "x" * 507 + "\nzzzz"]


def test_labels_that_the_model_cannot_tell_apart_or_write_are_refused(tmp_path):
    tokenizer = Tokenizer.from_file(path := str(tiny_model(tmp_path) / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(path)
    puppet = Puppet(tmp_path)
    with pytest.raises(RequestFailed, match="'No' and 'no', which are the same tokens"):
        puppet.prepare(HELLO | {"labels": ["No", "no"]})
    with pytest.raises(RequestFailed, match="a token that ends the reply"):
        puppet.prepare(HELLO | {"labels": ["a", "a<|im_end|>"]})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (HELLO | {"n": 2}, "n"),
        (HELLO | {"logprobs": True}, "logprobs"),
        (HELLO | {"guided_choice": ["a"]}, "guided_choice"),
        (HELLO | {"logit_bias": {"5": 1}}, "logit_bias"),
        (HELLO | TOOLS | {"tool_choice": "required"}, "tool_choice"),
        (HELLO | {"reasoning_effort": "high"}, "reasoning_effort"),
        (HELLO | {"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
        (HELLO | {"labels": "a,b"}, "labels"),
        ({"prompt": "a", "logprobs": 0}, "logprobs"),
        ({"prompt": ["a", "b"]}, "prompt"),
    ],
)
def test_a_field_that_labels_would_ignore_is_refused(body, param):
    with pytest.raises(InvalidRequest, match="'labels'") as refusal:
        request_for(LABELS | body)
    assert refusal.value.problem.param == param
