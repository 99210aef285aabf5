"""The command that measures the engine."""

from typing import Annotated

import typer

from batchmill.jobs import launch
from batchmill.jobs.cli import flags


@flags.with_machine
def bench(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A hub id[@revision], a folder or s3://….")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = None,
    requests: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="The requests of each workload.")
    ] = 256,
    seconds: Annotated[
        int, typer.Option(min=0, metavar="N", help="Lengths double while this time allows.")
    ] = 60,
    *,
    machine: flags.MachineOptions,
    as_json: flags.AsJson = False,
) -> None:
    """Measure the engine's speed with a model, beside this machine's roofline."""
    from batchmill.jobs.options import JobOptions

    JobOptions.check(quantize=quantize, dtype=dtype)
    command = launch.command(
        launch.BENCH,
        model=model,
        quantize=quantize,
        dtype=dtype,
        requests=requests,
        seconds=seconds,
        as_json=as_json,
        machine=machine,
    )
    launch.replace_process(command)
