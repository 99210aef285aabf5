"""The check's three commands. Each is a list of stages, whose parts run side by side."""

from fnmatch import fnmatchcase
from typing import NamedTuple

GB_FOR_A_MODEL, GB_FOR_A_SMALL_MODEL = 9, 2  # of the GPU's memory, by arithmetic
# With the number of shards of each.
KERNEL_TESTS = {"linear": 3, "attention": 1, "experts": 1, "recurrent": 1, "sampler": 1, "rows": 1}
FORWARD_SHARDS = 8
WEIGHTS = ["bf16", "int8", "int4", "fp8"]
EIGHT_BITS = ["int8", "fp8"]
PACKED = ["int2", "int3", "int4", "int8", "widened-fp8", "e8p", "fp8", "rotated-int8"]
INVARIANCE = [
    *(("llama", weights) for weights in WEIGHTS),
    ("qwen", "bf16"),
    ("mixtral", "bf16"),
    ("mixtral", "int4"),
    ("mixtral", "int8"),
]
SMALL_INVARIANCE = ["nemotron_h", "gemma4", "gpt_oss", "qwen3_5"]


class UnknownPart(Exception):
    pass


class Task(NamedTuple):
    name: str
    function: str  # as module.function
    arguments: dict
    gigabytes: int = GB_FOR_A_SMALL_MODEL
    is_offline: bool = False  # it compiles for a card, and launches nothing


class Stage(NamedTuple):
    weight: float  # the seconds that it is expected to need on an H100
    tasks: list[Task]


def kv_dtype_for(weights):
    """Weights of 8 bits are tried with the int8 cache."""
    return "int8" if weights in EIGHT_BITS else None


def commands(toy, checkpoints):
    """At toy size, each kind of part is left with one example."""

    def some(tasks):
        return tasks[-1:] if toy else tasks

    def shards(name, function, count, **arguments):
        if count == 1 or toy:
            return [Task(name, function, arguments)]
        return [
            Task(f"{name} {index + 1}", function, arguments | {"shard": [index, count]})
            for index in range(count)
        ]

    def alone(weight, name, function, **arguments):
        return Stage(weight, [Task(name, function, arguments)])

    def speed(weights):
        if weights in EIGHT_BITS:
            return alone(120, f"speed {weights}", "speed.eight_bits", weights=weights)
        return alone(75, f"speed {weights}", "speed.standard", weights=weights)

    compiling = Stage(40, [Task("compile", "compiling.served", {}, is_offline=True)])
    invariance = some([
        Task(f"invariance {model} {weights}", "engines.invariance",
             {"model": model, "weights": weights}, GB_FOR_A_MODEL)
        for model, weights in INVARIANCE
    ])  # fmt: skip
    small_invariance = some([
        Task(f"invariance {family}", "engines.invariance", {"model": family, "weights": "bf16"})
        for family in SMALL_INVARIANCE
    ])  # fmt: skip
    launches = some(
        [Task(f"launches {form}", "launches.repeat", {"form": form}) for form in PACKED]
    )
    kernel_tests = some([
        task
        for kernel, count in KERNEL_TESTS.items()
        for dtype in ("float32", "bfloat16", "float16")
        for task in shards(f"kernels {kernel} {dtype}", "conformance.run", count,
                           kernel=kernel, dtype=dtype)
    ])  # fmt: skip
    runs = [
        Task(f"run {folder.name}", "whole_job.run", {"folder": str(folder)})
        for folder in checkpoints
    ]
    proofs = [
        *(runs or [Task("run", "whole_job.run", {})]),
        *shards("forward", "forward_pass.compare", FORWARD_SHARDS),
        *invariance,
        *small_invariance,
        *launches,
        Task("kill", "engines.kill", {}),
        Task("nccl", "engines.gather_in_a_graph", {}),
        Task("two ranks", "engines.two_ranks", {}),
        Task("kernels eight-bit", "conformance.eight_bit", {}),
        *kernel_tests,
    ]
    return {
        "prove": [compiling, Stage(320, proofs), speed("bf16")],
        "tune": [
            Stage(60, [Task("screen tiles", "compiling.screen", {}, is_offline=True)]),
            alone(180, "tune tiles", "tuner.tune"),
            compiling,
            Stage(90, invariance + launches),
            alone(50, "kernel times", "kernel_times.measure"),
            alone(60, "sampling speed", "speed.sampled"),
        ],
        "measure": [
            *map(speed, WEIGHTS),
            alone(80, "speed transformers", "speed.rival"),
        ],
    }


def select(commands, names):
    """A command's stages, or those of the parts whose names start with these words or match."""
    if len(names) == 1 and names[0] in commands:
        return commands[names[0]]

    def matches(task, name):
        return fnmatchcase(task.name, name) or fnmatchcase(task.name, f"{name} *")

    stages = [stage for command in commands.values() for stage in command]
    tasks = [task for stage in stages for task in stage.tasks]
    for name in names:
        if not any(matches(task, name) for task in tasks):
            known = ", ".join(dict.fromkeys(task.name for task in tasks))
            raise UnknownPart(f"No part is called {name!r}. The parts are: {known}.")
    left = {task.name for task in tasks if any(matches(task, name) for name in names)}
    chosen = []
    for stage in stages:
        if wanted := [task for task in stage.tasks if task.name in left]:
            chosen.append(stage._replace(tasks=wanted))
            left -= {task.name for task in wanted}
    return chosen
