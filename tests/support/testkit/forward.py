"""Runs a loaded model with no engine around it, and the same model in transformers."""

import torch

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.kv_cache.sizes import CacheSizes
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.layers.block import ForwardBatch
from testkit.models import auto_class


def random_tokens(count, seed=0, below=256):
    return torch.randint(below, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def caches_for(model, blocks, slots=2):
    return KvCache(model, CacheSizes(blocks, blocks, slots)).tensors


def logits_of(model, prompts, chunk=None):
    """Each prompt's logits [length, V], from steps that take `chunk` tokens of every prompt."""
    device = model.device
    longest = max(map(len, prompts))
    blocks = -(-longest // BLOCK_TOKENS)
    caches = caches_for(model, blocks * len(prompts), slots=2 * len(prompts))
    results = [[] for _ in prompts]

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    for step, start in enumerate(range(0, longest, chunk or longest)):
        pieces = {i: p[start : start + (chunk or longest)] for i, p in enumerate(prompts)}
        pieces = {i: piece for i, piece in pieces.items() if piece}
        lengths = [len(piece) for piece in pieces.values()]
        tables = ints(list(range(i * blocks, (i + 1) * blocks)) for i in pieces)
        batch = ForwardBatch(
            tokens=ints(token for piece in pieces.values() for token in piece),
            output_rows=ints(range(sum(lengths))),
            positions=ints(start + offset for length in lengths for offset in range(length)),
            sequence_of_row=ints(s for s, length in enumerate(lengths) for _ in range(length)),
            first_rows=ints(sum(lengths[:s]) for s in range(len(lengths) + 1)),
            block_tables=tables,
            window_tables=tables,
            state_slots=ints([2 * i + step % 2, 2 * i + 1 - step % 2] for i in pieces),
        )
        logits = model.logits(model.forward(batch, caches))
        for i, rows in zip(pieces, logits.cpu().split(lengths), strict=True):
            results[i].append(rows)
    return [torch.cat(rows) for rows in results]


def prompt_logprobs(logits, prompt):
    """Of each token but the first."""
    return logits[:-1].log_softmax(-1).gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]


def transformers_model(folder, dtype=torch.float32):
    from transformers import AutoConfig

    model, report = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def transformers_logits(folder, prompt, dtype=torch.float32):
    return transformers_model(folder, dtype)(torch.tensor([prompt]), use_cache=False).logits[0]
