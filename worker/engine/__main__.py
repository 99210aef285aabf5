"""Starts an engine's process: `python -m batchmill.worker.engine SOCKET_FD`."""

import gc

gc.disable()  # importing torch makes no garbage, and looking for some takes a fifth of the time
from batchmill.worker.engine.process import main  # noqa: E402

gc.freeze()
gc.enable()
main()
