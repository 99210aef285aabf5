"""Proofs of the whole engine: equal bits, a restart, and collectives."""

import gc
import logging
import os
import signal
from dataclasses import asdict, replace
from importlib.util import find_spec

import torch
from checkpoints import MODELS, random_checkpoint, small_checkpoint
from plan import kv_dtype_for

from batchmill.worker.engine.distributed.group import Group, open_rendezvous
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.model_runner.cuda_graphs import record
from batchmill.worker.engine.request import EngineRequest, SamplingParams
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.supervision.supervisor import Supervisor
from testkit.generations import bits, greedy, tokens, varied_generations
from testkit.waiting import forbid_waiting


def invariance(part, model, weights):
    """Starting an engine checks each kernel against the reference, at this model's shapes."""
    if model in MODELS:
        folder, quantize = random_checkpoint(part, model, weights, layers=2)
    else:
        folder, quantize = small_checkpoint(part, model, torch_dtype="bfloat16"), None
    kv_dtype = kv_dtype_for(weights)
    generations = varied_generations(output_tokens=8 if part.toy else 40)
    generations.append(EngineRequest(tokens(9, seed=1), 8, SamplingParams(top_p=0.9), logprobs=1))
    if find_spec("llguidance"):  # a bare host may lack it
        generations.append(replace(generations[3], grammar="start: /[a-z]{3}( [0-9]{1,2}){99}/"))

    def start(graphs=False, overlap=False, **options):
        options = {"kv_cache_mb": 256, "graphs": graphs, "overlap": overlap} | options
        return start_engine(folder, part.machine(**options), quantize, kv_dtype=kv_dtype)

    def among(engine, crowd):
        others = [greedy(tokens(24, seed), 20 + seed % 30) for seed in range(100, 100 + crowd)]
        return bits(engine.generate(others + generations))[crowd:]

    engine, environment = start()
    part.note(environment=asdict(environment))
    expected = []
    for generation in generations:
        expected += bits(engine.generate([generation]))
        engine.scheduler.cache.prefixes.clear()

    crowd = 20 if part.toy else 400  # on the way up and down, the steps take every tile shape
    equal = {"batched": among(engine, crowd) == expected, "cached": among(engine, 0) == expected}
    engine.scheduler.cache.prefixes.clear()
    engine.scheduler.token_budget = 19
    equal["chunked, reordered"] = bits(engine.generate(generations[::-1]))[::-1] == expected
    part.note(equal_bits=equal)
    for name, options in [("graphs", {}), ("graphs, overlap", {"overlap": True})]:
        del engine
        gc.collect()  # a graph that is destroyed during a capture spoils it
        engine, _ = start(graphs=True, **options)
        equal[name] = among(engine, crowd) == among(engine, 0) == expected
        part.note(equal_bits=equal)
    assert all(equal.values()), equal

    engine.scheduler.cache.prefixes.clear()
    forbid_waiting(engine, part.device)
    among(engine, crowd)
    part.note(launches_without_waiting=True)


def kill(part):
    """The engine's own process is killed in mid-job, and its successor gives the same bits."""
    folder = small_checkpoint(part, "mixtral", torch_dtype="bfloat16")
    generations = [greedy(tokens(8, seed=0), 1), *varied_generations(output_tokens=300)]
    supervisor = Supervisor(hang_seconds=120)

    def outcomes(first_key, interrupt):
        for key, generation in enumerate(generations, first_key):
            supervisor.add(key, generation)
        ended = []
        while not ended:
            ended += supervisor.poll(0)
        interrupt()
        while len(ended) < len(generations):
            ended += supervisor.poll(1)
        assert len(dict(ended)) == len(ended), "a generation ended twice"
        return bits([outcome for _, outcome in sorted(ended)])

    def engine_id():
        return supervisor._process._process.pid

    supervisor.load(Load(folder, part.machine(kv_cache_mb=64)), give_up=lambda: False)
    expected, victim = outcomes(0, lambda: None), engine_id()
    logging.getLogger(Supervisor.__module__).setLevel(logging.ERROR)  # it warns of the restart
    survived = outcomes(len(generations), lambda: os.kill(victim, signal.SIGKILL))
    part.note(restarted=engine_id() != victim, equal_bits={"restarted": survived == expected})
    assert engine_id() != victim and survived == expected
    supervisor.close()


def gather_in_a_graph(part):
    """One card is enough to show that NCCL starts, and that a graph replays its collectives."""
    group = Group(0, 1, part.device)
    group.join(open_rendezvous())
    own, gathered = torch.zeros(2, 64, 4096, device=part.device)

    def step():
        gathered.copy_(group.gather(own * 2)[0])

    step()
    (replay,) = record([step], part.device)
    for _ in range(3):
        own.normal_()
        replay()
        assert gathered.equal(own * 2)
    part.note(collectives=torch.distributed.get_backend_config())


def two_ranks(part):
    if part.device.type == "cuda" and torch.cuda.device_count() < 2:
        part.note(skipped="there is no second GPU")
        return
    folder, scores = small_checkpoint(part, "mixtral", torch_dtype="bfloat16"), []
    generations = [greedy(tokens(200, seed), 20, prompt_logprobs=0) for seed in range(4)]
    for count in (1, 2):
        machine = part.machine(tensor_parallel=count, kv_cache_mb=256, graphs=True, overlap=True)
        engine, _ = start_engine(folder, machine)
        outcomes = engine.generate(generations)
        scores.append(torch.tensor([s.logprob for o in outcomes for s in o.prompt_logprobs]))
    difference = float((scores[0] - scores[1]).abs().mean())
    repeats = bits(engine.generate(generations[:1])) == bits(outcomes[:1])
    part.note(mean_logprob_difference=difference, equal_bits={"alone": repeats})
    assert difference < 0.05 and repeats
