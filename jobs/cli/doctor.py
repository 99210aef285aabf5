"""The commands that check this machine and its services, and measure it."""

import json
import subprocess
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from batchmill.jobs import launch
from batchmill.jobs.cli import flags
from batchmill.jobs.cli.flags import option


def doctor(
    model: flags.Model = None,
    base: flags.Base = None,
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    store: flags.Store = None,
    redis: flags.Redis = None,
    webhook: Annotated[
        bool, typer.Option("--webhook", help="Also send the webhook a test event.")
    ] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Check the device, the kernels (all kinds, or those of --model) and the services."""
    from batchmill.jobs.doctor.report import examine
    from batchmill.jobs.settings import Settings

    precision = _checked(quantize=quantize, dtype=dtype, kv_dtype=kv_dtype)
    machine = flags.machine(device, backend)
    settings = Settings.load(store=store, redis=redis)
    findings = _check_kernels(machine=machine, model=model, base=base, **precision)
    findings |= examine(settings, call_webhook=webhook)
    findings["ok"] &= findings["problem"] is None
    findings["ok"] &= all(row["ok"] is not False for row in findings["kernels"])
    print(json.dumps(findings, indent=2) if as_json else "\n".join(_in_words(findings)))
    raise typer.Exit(0 if findings["ok"] else 1)


@flags.with_machine
def bench(
    model: Annotated[
        str, option("NAME", "A hub id[@revision], a folder or s3://….")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    base: flags.Base = None,
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    requests: Annotated[
        int, option("N", "The requests of each workload.", min=1, max=10_000)
    ] = 256,
    seconds: Annotated[int, option("N", "Lengths double while this time allows.", min=0)] = 60,
    *,
    machine: flags.MachineOptions,
    as_json: flags.AsJson = False,
) -> None:
    """Measure the engine's speed with a model, beside this machine's roofline."""
    precision = _checked(quantize=quantize, dtype=dtype, kv_dtype=kv_dtype)
    options = {"model": model, "base": base, "as_json": as_json, **precision}
    command = launch.command(launch.BENCH, machine, **options, requests=requests, seconds=seconds)
    launch.replace_process(command)


def _checked(**given: str | None) -> dict[str, Any]:
    """These job options as the engine spells them: `bf16` is `bfloat16`."""
    from batchmill.jobs.options import JobOptions

    options = JobOptions.check(**given)
    return {name: getattr(options, name) for name in given}


def _check_kernels(**options: Any) -> dict[str, Any]:
    command = launch.command(launch.DOCTOR, **options)
    ended = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    nothing: dict[str, Any] = {"problem": None, "kernels": []}
    if ended.returncode:
        return nothing | {"problem": f"The kernels' check crashed with status {ended.returncode}."}
    return nothing | dict(json.loads(ended.stdout.splitlines()[-1]))


def _services_in_words(findings: dict[str, Any]) -> Iterator[str]:
    for service in (*findings["services"], findings["webhook"]):
        yield f"{service['name']:9}{service['detail']}"
        for operation in service.get("operations", ()):
            yield f"  {operation['name']:29}{operation['detail']}"
    for finding in findings["damage"]:
        yield f"{'newer' if finding['is_newer'] else 'DAMAGED':9}{finding['message']}"


def _in_words(findings: dict[str, Any]) -> list[str]:
    """The long table of kernels comes first, or it would push the rest off the screen."""
    return [*_kernels_in_words(findings), "", *_services_in_words(findings)]


def _kernels_in_words(findings: dict[str, Any]) -> list[str]:
    if findings["problem"]:
        return [f"engine   FAILED: {findings['problem']}"]
    lines = [
        "device   {device}; {cores} cores and {free_memory_mb:,} MB free".format(**findings),
        f"kernels  {' '.join(filter(None, (findings[k] for k in ('backend', 'isa', 'dtype'))))}",
        "",
    ]
    if not findings["kernels"]:
        return [*lines, "The slow reference kernels are in use; there is nothing to compare."]
    width = max(len(row["kernel"]) for row in findings["kernels"])
    lines.append(f"{'kernel':{width}}  {'error':>8}  {'tolerance':>9}  result")
    for row in findings["kernels"]:
        error = "-" if row["error"] is None else f"{row['error']:.1e}"
        result = "ok" if row["ok"] else f"FAILED: {row['exception'] or 'wrong results'}"
        lines.append(f"{row['kernel']:{width}}  {error:>8}  {row['tolerance']:>9}  {result}")
    return lines
