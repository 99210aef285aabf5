"""The process behind `batchmill lm-eval`: the harness's own CLI, once our model is registered."""

import sys

import lm_eval.models  # noqa: F401  (the harness lists its own only if none is registered yet)
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import model_registry

from batchmill.jobs.errors import BatchmillError, UsageError
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.harness.model import BatchmillLM

if "batchmill" not in model_registry:  # later releases find the entry point
    model_registry.register("batchmill")(BatchmillLM)
try:
    cli_evaluate()
except (BatchmillError, ModelError, ModelUnavailable, RequestFailed) as error:
    print(error, file=sys.stderr)
    sys.exit(2 if isinstance(error, UsageError) else 1)
except KeyboardInterrupt:
    sys.exit(130)
