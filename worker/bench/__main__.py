"""The process behind `batchmill bench`. It takes its order as JSON, and prints the report."""

import json
import logging
import os
import signal
import sys
from typing import Any

from batchmill.kernels.interface import UnusableDevice
from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker import sources
from batchmill.worker.bench.measure import Bench
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.serving.devices import refuse_early

_HEADING = "workload       requests  shared  prompt  output  seconds  output tokens/s  of roofline"
_ROW = (
    "{name:13}  {requests:8}  {shared_tokens:6}  {prompt_tokens:6}  {output_tokens:6}  "
    "{seconds:7.2f}  {output_tokens_per_second:15,.0f}  {share_of_roofline:11.0%}"
)


def report(order: dict[str, Any]) -> None:
    name, revision = order["model"], sources.pin_with_base(order["model"], order["base"])
    machine = MachineOptions(**order["machine"])
    refuse_early(machine)
    folder = sources.fetch(name, revision)
    bench = Bench(folder, machine, order["quantize"], order["dtype"], order["kv_dtype"])
    rows = bench.run(order["requests"], order["seconds"])
    if order["as_json"]:
        facts = {"format": 1, "model": name, "revision": revision, **bench.facts}
        print(json.dumps(facts | {"runs": list(rows)}, indent=2))
        return
    environment, peaks = bench.facts["environment"], bench.facts["peaks"]
    kernels = [environment[key] for key in ("backend", "isa", "dtype", "quantization")]
    cache = f", {environment['kv_dtype']} KV cache" if environment["kv_dtype"] else ""
    print(f"model    {name}, loaded in {bench.facts['load_seconds']:.1f} s")
    print(f"kernels  {' '.join(filter(None, kernels))}{cache}")
    print(
        f"device   {environment['device']}: {peaks['flops'] / 1e9:,.0f} GFLOP/s and "
        f"{peaks['bytes_per_second'] / 1e9:,.0f} GB/s\n\n{_HEADING}"
    )
    for row in rows:
        print(_ROW.format(**row), flush=True)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="%(message)s")
    try:
        report(json.loads(sys.argv[1]))
    except (ModelError, ModelUnavailable, UnusableDevice, RequestFailed) as error:
        sys.exit(str(error))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("The model does not fit in this machine's memory.")
    sys.stdout.flush()
    os._exit(0)  # NCCL can hang in an orderly exit while graphs hold on to it


main()
