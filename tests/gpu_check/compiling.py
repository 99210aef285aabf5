"""Compiles for the card on every core, into the Triton cache that the other parts read."""

import json
import multiprocessing
import os

import torch
from matrices import FORMATS
from plan import INVARIANCE, kv_dtype_for
from tuner import KINDS, SCREENED, candidates

from batchmill.kernels.gpu.tiles import card_for
from batchmill.kernels.quantize import int4_for_gpu, quantize
from testkit.offline_gpu import models
from testkit.offline_gpu.checks import faults_of
from testkit.offline_gpu.compiler import inspect, recording
from testkit.offline_gpu.variants import matmul_variant, table_of
from testkit.tiles import tile_name

CONFIGS = {"llama": models.LLAMA_3_8B, "qwen": models.QWEN_2_5_7B, "mixtral": models.MIXTRAL_8X7B}

_variants = []  # forked processes inherit these, which cannot be pickled


def served(part):
    """The variants that the large models' start-up checks launch, which are all that they use."""
    forms = {"bf16": FORMATS["dense"], "fp8": FORMATS["fp8"]}
    ones = torch.ones(16, 256)
    forms |= {"int8": quantize(ones, "int8").format, "int4": int4_for_gpu(ones).format}
    with recording(part.capability) as variants, models.checked_backend("bfloat16") as backend:
        for model, weights in INVARIANCE[: 1 if part.toy else None]:
            int8_cache = kv_dtype_for(weights) == "int8"
            head = forms["int8" if weights.startswith("int") else "bf16"]
            models.load(
                backend, CONFIGS[model], {"lm_head": head, "": forms[weights]}, 1, int8_cache
            )
    part.note(variants=len(_on_all_cores(_compile, list(variants)[: 2 if part.toy else None])))


def screen(part):
    """Find the candidate tiles whose machine code passes the compile tests, in every format."""
    card = card_for(f"sm_{part.capability}")
    kinds = [kind for kind in KINDS if getattr(card, kind)]
    passed = {kind: dict.fromkeys(candidates(card, kind, part.toy)) for kind in kinds}
    forms = [KINDS[kind][0] for kind in kinds] if part.toy else FORMATS
    kind_of = {form: table_of(FORMATS[form], part.capability) for form in forms}
    cases = [(form, tile) for form in forms for tile in passed[kind_of[form]]]
    variants = [matmul_variant(part.capability, torch.bfloat16, FORMATS[f], t) for f, t in cases]
    faults = _on_all_cores(_faults, variants)
    for (form, tile), broken in zip(cases, faults, strict=True):
        if broken:
            part.add(dropped={"tile": tile_name(tile), "format": form, "broken promises": broken})
            passed[kind_of[form]].pop(tile, None)
    part.note(passed={kind: list(map(tile_name, kept)) for kind, kept in passed.items()})
    assert all(passed.values()), "no tile is left to time"
    (part.work / SCREENED).write_text(json.dumps({k: list(kept) for k, kept in passed.items()}))


def _on_all_cores(work, variants):
    _variants[:] = variants
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        return pool.map(work, range(len(variants)), chunksize=1)


def _compile(index):
    _variants[index].compile()


def _faults(index):
    try:
        return faults_of(inspect(_variants[index]))
    except Exception as error:  # a candidate need not be a shape that Triton can compile
        return [f"compiles: {error!r:.300}"]
