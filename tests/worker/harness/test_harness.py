"""The harness's `hf` model type is the oracle."""

import json
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
import torch

from batchmill.jobs.errors import UsageError
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.harness_tasks import (
    OFFLINE,
    TOLERANCE,
    evaluate,
    largest_difference,
    load_both,
    logged_responses,
    write_tasks,
)
from testkit.models import TOKENS, tiny_model
from testkit.needs import ROOT, SMALL_MODEL, missing
from testkit.word_problems import word_problems

HARNESS = (sys.executable, "-P", "-m", "batchmill.jobs.cli", "lm-eval")
CONTEXT = 256


@pytest.fixture(scope="module", autouse=True)
def offline_on_one_thread():
    if not find_spec("lm_eval"):
        missing("lm-eval is not installed")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # they would only wait for each other on a busy machine
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """The later problems outgrow the context, so prompts are cut and rolling takes windows."""
    problems = [
        {
            "question": f"Zoë has {n} pears{' and one more' * n * n}. How many?",
            "answer": f"She has {n} + {n * n}.\n#### {n + n * n}",
        }
        for n in range(7)
    ]
    return write_tasks(tmp_path_factory.mktemp("tasks"), problems[2:], problems[:2])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With no padding among its logits: `hf` would sample that, and the engine never does."""
    folder = tmp_path_factory.mktemp("model")
    return tiny_model(folder, max_position_embeddings=CONTEXT, vocab_size=TOKENS)


@pytest.fixture(scope="module")
def both(model):
    return load_both(str(model))


def ask(lm, kind, *requests):
    from lm_eval.api.instance import Instance

    return getattr(lm, kind)([Instance(kind, {}, it, n) for n, it in enumerate(requests)])


@pytest.mark.parametrize("chat", [False, True])
def test_every_kind_of_request_agrees_with_hf(both, tasks, chat):
    options = {"apply_chat_template": chat, "system_instruction": "Count." if chat else None}
    ours, theirs = (evaluate(lm, tasks, **options) for lm in both)
    assert any(theirs["local_generate"])
    assert largest_difference(ours, theirs) < TOLERANCE


def test_single_tokens_and_an_empty_context_agree_with_hf(both):
    letters = [("Pick one:", chr(code)) for code in range(32, 127)]
    for requests in (letters, [("", "Hello"), ("<|endoftext|>Hi ", "there")]):
        ours, theirs = ({"any": ask(lm, "loglikelihood", *requests)} for lm in both)
        assert largest_difference(ours, theirs) < TOLERANCE


def test_a_greedy_continuation_is_recognised(both):
    ours = both[0]
    contexts = [f"Number {n}:" for n in range(40)]
    texts = ask(ours, "generate_until", *((it, {"max_gen_toks": 2}) for it in contexts))
    plain = [pair for pair in zip(contexts, texts, strict=True) if pair[1].isascii() and pair[1]]
    flags = [[flag for _, flag in ask(lm, "loglikelihood", *plain)] for lm in both]
    assert flags[0] == flags[1]
    assert any(flags[0])


def test_a_prefilled_answer_is_continued_as_by_hf(both):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    ours, theirs = (lm.apply_chat_template(chat, add_generation_prompt=False) for lm in both)
    assert ours == theirs


def test_repeats_of_a_sampled_request_differ_and_can_be_repeated(both):
    request = ("Once", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 12})
    first, again = (ask(both[0], "generate_until", request, request) for _ in range(2))
    assert first == again
    assert first[0] != first[1]


def test_a_numeric_think_end_token_cuts_as_hf_does(both, monkeypatch):
    ours, theirs = both
    request = ("Once", {"max_gen_toks": 12})
    (whole,) = ask(ours, "generate_until", request)
    generated = theirs.model.generate(torch.tensor([ours.tok_encode("Once")]), max_new_tokens=12)
    token = int(generated[0, -8])
    arguments = ours._arguments.model_dump(exclude_unset=True) | {"think_end_token": token}
    monkeypatch.setattr(ours, "_arguments", ours._arguments.check("--model_args", arguments))
    monkeypatch.setattr(theirs, "think_end_token", token)
    assert ask(ours, "generate_until", request) == ask(theirs, "generate_until", request) != [whole]


@pytest.mark.parametrize(
    ("end", "context", "reply", "answer"),
    [
        (None, "Q", "<think>41\n\nNo.</think>\n\n42\n\nQ", "42"),
        (None, "Q<think>\n", "41</think>42", "42"),
        (None, "Q", "<think>41", ""),
        (None, "Q", " 42 </think> 43", " 42 </think> 43"),
        ("</think>", "Q", "<think>41", ""),
        ("So:", "Q", "41\n\nSo: 42\n\nQ", "42"),
        ("<|im_start|>", "Q", "41\n\n<|im_start|> 42", "42"),
    ],
)
def test_the_harness_sees_the_answer_alone(model, end, context, reply, answer):
    from batchmill.worker.harness.answers import AnswerReader

    tokenizer = load_tokenizer(model)
    reader = AnswerReader(tokenizer, "<think></think>", end)
    request = reader.for_engine(EngineRequest([1], 99, stop_strings=("\n\n",)), context)
    assert bool(request.stop_strings) == (end is None)
    assert reader.answer(request, tokenizer.encode(reply, False), ["\n\n"]) == answer


def test_an_unknown_argument_is_refused_by_name(both):
    with pytest.raises(UsageError, match="load_in_4bit"):
        type(both[0])(pretrained="any", load_in_4bit=True)
    with pytest.raises(UsageError, match="num_beams"):
        ask(both[0], "generate_until", ("Once", {"num_beams": 4}))


def test_the_entry_point_names_the_model_type(both):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["lm_eval.models"]["batchmill"]) is type(both[0])


@pytest.mark.long
def test_the_command_runs_the_harness_own_cli(both, model, tasks, tmp_path):
    arguments = ["--model", "batchmill", "--model_args", f"pretrained={model},dtype=float32"]
    arguments += [
        "--tasks",
        tasks / "local_choice.yaml",
        "--num_fewshot",
        "2",
        "--batch_size",
        "auto",
    ]
    arguments += ["--output_path", tmp_path, "--log_samples"]
    done = subprocess.run([*HARNESS, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "acc_norm" in done.stdout
    ours = {"local_choice": logged_responses(tmp_path, "local_choice")}
    assert largest_difference(ours, evaluate(both[1], tasks, ["local_choice"])) < TOLERANCE
    (results,) = tmp_path.rglob("results_*.json")
    assert json.loads(results.read_text())["config"]["engine"]["dtype"] == "float32"


@pytest.mark.slow
def test_a_real_model_agrees_with_hf_on_word_problems(tmp_path):
    questions, examples = word_problems(4), word_problems(1, seed=1)
    folder, both = write_tasks(tmp_path, questions, examples), load_both(SMALL_MODEL)

    def check(names, **options):
        ours, theirs = (evaluate(lm, folder, names, shots=1, **options) for lm in both)
        difference = largest_difference(ours, theirs)
        print(f"{names}, {options}: the largest difference is {difference:.2g}")
        assert difference < TOLERANCE

    for chat in (False, True):
        check(["local_choice", "local_letter", "local_generate"], apply_chat_template=chat)
    # torch's float32 log_softmax is too high by about 2e-5 a token, which a long text adds up.
    both[1].softmax_dtype = torch.float64
    check(["local_rolling"])
