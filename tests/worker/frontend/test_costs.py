"""What a request may cost the engine, counted in tokens and rows."""

import pytest

from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.layers.model import Model
from testkit.asking import Puppet
from testkit.models import tiny_model

PROMPT = [3 + index % 250 for index in range(500)]


@pytest.fixture
def run(tmp_path):
    def run(body, **config):
        folder = tiny_model(tmp_path, **config)
        engine, _ = start_engine(folder, MachineOptions(device="cpu", kv_cache_mb=16))
        return engine.generate(Puppet(folder).prepare(body).engine_requests)

    return run


def test_choices_compute_their_prompt_once(run):
    completions = run({"prompt": PROMPT, "n": 8, "max_tokens": 2})
    computed = sum(len(PROMPT) - completion.cached_tokens for completion in completions)
    assert len(PROMPT) <= computed < 1.5 * len(PROMPT)


def test_scoring_never_holds_all_of_a_prompts_logits(run, monkeypatch):
    sizes, logits = [], Model.logits
    monkeypatch.setattr(Model, "logits", lambda *args: sizes.append(len(args[1])) or logits(*args))
    body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
    (completion,) = run(body, vocab_size=1 << 16, tie_word_embeddings=True)
    assert len(completion.prompt_logprobs) == len(PROMPT) - 1
    assert max(sizes) < len(PROMPT) / 2
