"""The arguments and options that several commands share."""

import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchmill.jobs.errors import UsageError
from batchmill.jobs.machine import BackendName, machine_options

if TYPE_CHECKING:
    from batchmill.jobs.client import Client
    from batchmill.jobs.options import JobOptions

Command = Callable[..., None]
MachineOptions = dict[str, Any]
LazyJobOptions = Callable[[], "JobOptions"]  # lazy, so that `run` can start its engine first


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def _switch(name: str, help: str) -> Any:
    more = f"Default: on a GPU. Or BATCHMILL_{name.upper()}."
    return typer.Option(f"--{name}/--no-{name}", help=f"{help} {more}", show_default=False)


def _local_folder(path: Path) -> Path:
    if path.parts[:1] == ("s3:",):
        raise UsageError("--out takes a folder on this machine. For results in S3, use `submit`.")
    return path


Input = Annotated[str, argument("INPUT", "A file, a folder, - for stdin, or s3://….")]
JobId = Annotated[str, argument("ID", "The job's id.")]
Out = Annotated[Path, option("DIR", "The folder for the result files.", callback=_local_folder)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Model = Annotated[
    str | None, option("NAME", "A hub id[@revision], a folder or s3://…. Overrides the lines.")
]
Base = Annotated[
    str | None,
    option("NAME", "An adapter's base, or a model that lends its tokenizer and chat template."),
]
Quantize = Annotated[str | None, option("int8|int4|fp8", "Quantize the weights as they load.")]
Dtype = Annotated[str | None, option("TYPE", "float32, float16 or bfloat16.")]
KvDtype = Annotated[str | None, option("int8", "Keep the KV cache in 8 bits.")]
_JOB_FLAGS: dict[str, Any] = {
    "model": Model,
    "base": Base,
    "quantize": Quantize,
    "dtype": Dtype,
    "kv_dtype": KvDtype,
    "seed": Annotated[int | None, option("N", "Seeds the requests that have no seed. Default: 0.")],
    "sampling_defaults": Annotated[
        str | None, option("openai|model", "model: generation_config.json's. Default: openai.")
    ],
    "date": Annotated[str | None, option("YYYY-MM-DD", "What chat templates see. Default: today.")],
    "set": Annotated[
        list[str] | None, option("KEY=VALUE", "A default for each body; @file reads the value.")
    ],
    "template": Annotated[
        str | None, option("TEXT", "Makes a prompt of each row of a table; @file reads it.")
    ],
    "id_column": Annotated[str | None, option("NAME", "The column that holds each row's id.")],
    "labels": Annotated[
        str | None, option("A,B,…", "Answer with the likeliest of these; @file reads them.")
    ],
    "schema": Annotated[str | None, option("@FILE", "Answer with JSON that fits this schema.")],
    "embed": Annotated[bool | None, typer.Option("--embed", help="Embed each row's text.")],
    "limit": Annotated[int | None, option("N", "Take only the first N lines or rows.")],
    "input_format": Annotated[
        str | None, option("FORMAT", "jsonl, json, csv, tsv or parquet. Default: detect.")
    ],
    "reuse": Annotated[
        str | None,
        option("ID|DIR", "Take matching answers from that job. On a schedule, also: previous."),
    ],
    "shard_size": Annotated[int | None, option("LINES", "Default: 32 to 1000, by the job's size.")],
    "queue": Annotated[list[str] | None, option("NAME", "The queue. Default: default.")],
    "priority": Annotated[
        str | None, option("low|normal|high", "Its share of the queue. Default: normal.")
    ],
    "expires_in": Annotated[str | None, option("TIME", "Such as 90s, 30m or 24h. Default: never.")],
    "metadata": Annotated[list[str] | None, option("KEY=VALUE", "A label for the manifest.")],
}

Device = Annotated[str, option("NAME", "auto, cpu, cuda or cuda:N.", show_default=False)]
Backend = Annotated[BackendName, typer.Option(help="Which kernels to use.", show_default=False)]
Threads = Annotated[int | None, option("N", "CPU threads. Default: all that it may use.", min=1)]
TensorParallel = Annotated[
    int, option("N", "Split the model over N devices.", min=1, show_default=False)
]
KvCacheMb = Annotated[int | None, option("MB", "The size of the KV cache.", min=1)]
MaxBatchTokens = Annotated[int | None, option("N", "The tokens of one step.", min=1)]
MaxSequences = Annotated[int | None, option("N", "The sequences that run at once.", min=1)]
CudaGraphs = Annotated[bool | None, _switch("graphs", "Replay small steps as CUDA graphs.")]
Overlap = Annotated[bool | None, _switch("overlap", "Launch each step before the last is read.")]
NoFallback = Annotated[
    bool,
    typer.Option(
        "--no-fallback",
        help="Refuse work rather than run it on reference kernels or a CPU that was not asked for.",
    ),
]

Store = Annotated[
    str | None, option("ADDRESS", "A folder or s3://bucket/prefix. Or BATCHMILL_STORE.")
]
Redis = Annotated[str | None, option("URL", "The Redis server. Or BATCHMILL_REDIS.")]
LeaseSeconds = Annotated[float | None, option("SECONDS", "Or BATCHMILL_LEASE_SECONDS.")]
CheckpointSeconds = Annotated[float | None, option("SECONDS", "Or BATCHMILL_CHECKPOINT_SECONDS.")]
Models = Annotated[
    str | None, option("PATTERNS", "The models that may be loaded. Or BATCHMILL_MODELS.")
]


def connect(store: str | None, redis: str | None = None) -> "Client":
    from batchmill.jobs import logs
    from batchmill.jobs.client import Client

    logs.use_sentences()
    return Client(store, redis)


def export_settings(**settings: object) -> None:
    """Put flags in the environment, where child processes look and `ps` does not."""
    for name, value in settings.items():
        if value is not None:
            os.environ[f"BATCHMILL_{name.upper()}"] = str(value)


def machine(
    device: Device = "auto",
    backend: Backend = "auto",
    threads: Threads = None,
    tensor_parallel: TensorParallel = 1,
    kv_cache_mb: KvCacheMb = None,
    max_batch_tokens: MaxBatchTokens = None,
    max_sequences: MaxSequences = None,
    graphs: CudaGraphs = None,
    overlap: Overlap = None,
    no_fallback: NoFallback = False,
) -> MachineOptions:
    """The machine options, as a worker's process takes them."""
    return machine_options(**locals())


def _job_options(
    set: list[str] | None, template: str | None, metadata: list[str] | None = None, **others: Any
) -> "JobOptions":
    from batchmill.jobs.inputs.defaults import parse_defaults, read_argument, read_schema
    from batchmill.jobs.options import JobOptions
    from batchmill.jobs.requests.errors import InvalidRequest

    if others["id_column"] is not None and template is None:
        raise UsageError("--id-column needs --template; a request's id is its 'custom_id'.")
    try:
        template = None if template is None else read_argument(template)
        defaults = parse_defaults(set or ())
        for name, read in (("labels", read_argument), ("schema", read_schema)):
            if others.get(name) is not None:
                others[name] = read(others[name])
    except InvalidRequest as error:
        raise UsageError(str(error)) from None
    others["queue"] = one_queue(others.get("queue"))
    return JobOptions.check(
        set=defaults, template=template, metadata=metadata_of(metadata), **others
    )


def metadata_of(pairs: list[str] | None) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs or ()]
    if not all(key and equals for key, equals, _ in parts):
        raise UsageError("--metadata takes KEY=VALUE.")
    return {key: value for key, _, value in parts}


def one_queue(names: list[str] | None) -> str:
    """`--queue` is declared as repeatable, or Typer would keep the last one and say nothing."""
    first, *others = dict.fromkeys(names or ["default"])
    if others:
        raise UsageError(
            f"--queue is given as both {first!r} and {others[0]!r}, but a job or a worker has one "
            "queue. Start a worker for each, or order one queue's jobs with --priority."
        )
    return first


def with_machine(command: Command) -> Command:
    """Give a command the flags of `machine`, and pass it their result as `machine`."""
    flags = signature(machine).parameters
    return _with_flags("machine", flags, lambda given: machine(**given), command)


def with_job_options(names: str = " ".join(_JOB_FLAGS)) -> Callable[[Command], Command]:
    """Give a command these job flags, in this order. Its `options` checks them when called."""
    flags = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_JOB_FLAGS[name])
        for name in names.split()
    }
    return partial(_with_flags, "options", flags, lambda given: partial(_job_options, **given))


def _with_flags(
    name: str, flags: Mapping[str, Parameter], make: Callable[[Any], object], command: Command
) -> Command:
    """Replace the command's parameter `name` by `flags`, in the signature that Typer reads."""

    @wraps(command)
    def call(**given: Any) -> None:
        value = make({flag: given.pop(flag) for flag in flags})
        command(**given, **{name: value})

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in signature(command).parameters.values()
        for parameter in (flags.values() if own.name == name else [own])
    ]
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
