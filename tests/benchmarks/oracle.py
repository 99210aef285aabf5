"""Prompt log-probabilities from transformers in float32, against which each engine is measured."""

import hashlib
import json
import math
from pathlib import Path
from statistics import fmean

from cache import cached, model_folder
from processes import BenchmarkError

DEFAULT_TEXT = Path(__file__).with_name("accuracy.txt")
DEFAULT_TOKENS = 1400
_INT4_GROUP = 32


class Sample:
    """The first tokens of a text. Each list of log-probabilities leaves out the very first."""

    def __init__(self, model, text=DEFAULT_TEXT, tokens=DEFAULT_TOKENS):
        from transformers import AutoTokenizer

        self._folder = model_folder(model)
        tokenizer = AutoTokenizer.from_pretrained(self._folder)
        encoded = tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False)
        self.ids = encoded.input_ids[:tokens]
        if len(self.ids) < 2:
            raise BenchmarkError("the text must have at least two tokens")
        self._exact = self._logprobs("float32")

    def difference(self, logprobs):
        """The mean absolute difference from float32."""
        return fmean(map(abs, self._losses(logprobs)))

    def perplexity_change(self, logprobs):
        return math.expm1(fmean(self._losses(logprobs)))

    def plain_int4_logprobs(self):
        return self._logprobs("plain-int4", _round_to_int4)

    def _losses(self, logprobs):
        if len(logprobs) != len(self._exact):
            raise BenchmarkError(f"{len(logprobs)} log-probabilities, not {len(self._exact)}")
        return [exact - found for exact, found in zip(self._exact, logprobs, strict=True)]

    def _logprobs(self, kind, alter=None):
        """These are kept, as a large model is slow in float32. A folder's name is its commit."""

        def compute(path):
            import torch
            from transformers import AutoModelForCausalLM

            network = AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32)
            with torch.no_grad():
                if alter:
                    alter(network)
                ids = torch.tensor(self.ids)
                logits = network(ids[None]).logits[0, :-1]
            path.write_text(
                json.dumps(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist())
            )

        digest = hashlib.sha256(json.dumps([str(self._folder), self.ids]).encode()).hexdigest()
        return json.loads(cached(f"oracles/{digest[:16]}-{kind}.json", compute).read_text())


def _round_to_int4(network):
    """Sixteen even levels across each group's range, with no search. The head, the routers and
    the activations stay exact, which only makes this harder to beat."""
    for name, weight in network.named_parameters():
        if weight.dim() > 1 and ".layers." in name and "router" not in name:
            groups = weight.view(-1, _INT4_GROUP)
            low, high = groups.amin(1, True).clamp(max=0), groups.amax(1, True).clamp(min=0)
            scale = ((high - low) / 15).clamp(min=1e-30)
            zero = (-low / scale).round()
            groups.copy_((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale)
