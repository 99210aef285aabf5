"""Files that others wrote: the real quantizers' checkpoints, and trained models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from batchmill.worker.loader.load import load_model
from batchmill.worker.sources import fetch, pin
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.forward import logits_of, prompt_logprobs, transformers_logits
from testkit.needs import shared

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE = [
    "allenai/OLMo-2-0425-1B-Instruct",
    "ibm-granite/granite-3.3-2b-instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
TEXT = (
    "A mill grinds 240 kg of wheat a day. On Monday it stood still for a third of the day, and on "
    "Tuesday it ran a quarter longer than usual. How much did it grind in the two days?\n"
    "Monday: 240 * 2 / 3 = 160. Tuesday: 240 * 5 / 4 = 300. Together that is 460 kg.\n"
    "def total(days):\n    return sum(240 * share for share in days)\n"
    "Die Mühle mahlte an beiden Tagen zusammen 460 Kilogramm Weizen."
)
RANDOM = sorted(it.parent for it in Path(__file__).parent.glob("checkpoints/*/expected.json"))
# These are trained, and add QuIP# and AutoAWQ, whose tools need an older transformers.
TRAINED = [
    "mixtral",
    "mixtral-awq-4bit",
    "mixtral-gptq-4bit-projnames",
    "qwen2",
    "qwen2-awq-4bit",
    "qwen2-ct-fp8-dynamic",
    "qwen2-ct-w4a16",
    "qwen2-ct-w8a8",
    "qwen2-gptq-2bit",
    "qwen2-gptq-2bit-asym",
    "qwen2-gptq-3bit",
    "qwen2-gptq-4bit",
    "qwen2-gptq-4bit-actorder",
    "qwen2-gptq-8bit",
    "qwen2-quip-2bit",
]


@pytest.mark.parametrize("folder", RANDOM, ids=lambda folder: folder.name)
def test_real_quantizers_files_give_their_expected_values(folder, backend):
    expected = json.loads((folder / "expected.json").read_text())
    (logits,) = logits_of(load_model(folder, backend), [expected["prompt"]])
    ours = prompt_logprobs(logits, expected["prompt"])
    torch.testing.assert_close(ours, torch.tensor(expected["logprobs"]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", TRAINED)
def test_trained_and_quantized_models_give_their_expected_values(name, backend):
    folder = shared(f"checkpoints/{name}")
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    texts = [case["prompt"] + case["greedy"] for case in cases]
    for case, logits in zip(cases, logits_of(load_model(folder, backend), texts), strict=True):
        length = len(case["prompt"])
        torch.testing.assert_close(
            prompt_logprobs(logits[:length], case["prompt"]),
            torch.tensor(case["prompt_logprobs"][1:]),
            atol=0.005 if "quip" in name else 0.002,
            rtol=0,
        )
        assert logits[length - 1 : -1].argmax(1).tolist() == case["greedy"]


@pytest.mark.slow
def test_granite_matches_transformers(cpu):
    folder = fetch(GRANITE, pin(GRANITE))
    prompt = load_tokenizer(folder).encode(TEXT)
    ours = prompt_logprobs(logits_of(load_model(folder, cpu), [prompt])[0], prompt)
    theirs = prompt_logprobs(transformers_logits(folder, prompt), prompt)
    print(f"mean difference over {len(ours)} tokens: {(ours - theirs).abs().mean():.1e}")
    assert (ours - theirs).abs().mean() < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSE)
def test_trained_dense_models_match_transformers_and_answer_with_int8(cpu, tmp_path, name):
    folder = fetch(name, pin(name))
    prompt = load_tokenizer(folder).encode(TEXT)
    ours = prompt_logprobs(logits_of(load_model(folder, cpu), [prompt])[0], prompt)
    difference = (ours - prompt_logprobs(transformers_logits(folder, prompt), prompt)).abs().mean()
    print(f"{name}: mean difference over {len(ours)} tokens: {difference:.1e}")
    assert difference < 0.001

    question = {"role": "user", "content": "What is the capital of France? Answer briefly."}
    line = {"messages": [question], "max_tokens": 16, "temperature": 0}
    line["chat_template_kwargs"] = {"enable_thinking": False}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    command = [Path(sys.executable).with_name("batchmill"), "run", tmp_path / "in.jsonl"]
    options = ["--out", tmp_path / "out", "--model", name, "--quantize", "int8", "--no-fallback"]
    subprocess.run([*command, *options, "--device", "cpu"], check=True)
    (choice,) = json.loads((tmp_path / "out/output.jsonl").read_text())["response"]["body"][
        "choices"
    ]
    print(choice["message"]["content"])
    assert "Paris" in choice["message"]["content"]
