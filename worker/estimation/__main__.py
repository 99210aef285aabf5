"""The process that measures one model. It takes its order as JSON, and prints one line: the
measurement, or why there is none. It ends when its standard input closes."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time
from typing import Any

signal.signal(signal.SIGINT, signal.SIG_DFL)
gc.disable()  # as in an engine's process, whose start this one measures
from batchmill.jobs.estimation.estimate import Measurement  # noqa: E402
from batchmill.jobs.state import catalog, model_identity  # noqa: E402
from batchmill.jobs.store import open_store  # noqa: E402
from batchmill.kernels.interface import UnusableDevice  # noqa: E402
from batchmill.kernels.shortage import is_out_of_memory  # noqa: E402
from batchmill.worker.engine.settings import MachineOptions  # noqa: E402
from batchmill.worker.errors import ModelError, ModelUnavailable  # noqa: E402
from batchmill.worker.estimation.measure import Measurer  # noqa: E402

_GC_THRESHOLD = 100_000


def measure(order: dict[str, Any]) -> Measurement:
    store, model = open_store(order["store"]), order["model"]
    job = catalog.load(store, order["job"])
    found = Measurement(
        model=model_identity.label(job.models, model),
        lines=sum(shard.lines for shard in job.shards if shard.model == model),
        import_seconds=time.time() - order["started_at"],
    )
    try:
        measurer = Measurer(store, job, model, MachineOptions(**order["machine"]))
    except ModelError as error:
        found.problem, found.failed_lines = str(error), found.lines
    else:
        measurer.measure(found)
    return found


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()
    logging.basicConfig(format="%(message)s")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    reply = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)  # libraries print
    try:
        line = measure(json.loads(sys.argv[1])).model_dump_json()
    except (ModelUnavailable, UnusableDevice) as error:
        line = " ".join(str(error).split())
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        line = "The model does not fit in this machine's memory."
    print(line, file=reply, flush=True)
    os._exit(0)  # NCCL can hang in an orderly exit while graphs hold on to it


main()
