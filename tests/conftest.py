import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

# No test may reach a real cloud account or an instance's metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "BATCHMILL_"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is first imported, which transformers may do before we do.
if not any(Path("/dev", node).exists() for node in ("nvidiactl", "dxg")):
    os.environ["TRITON_INTERPRET"] = "1"

if find_spec("hypothesis"):  # a bare GPU host runs the kernels' tests without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

pytest.register_assert_rewrite("testkit")
