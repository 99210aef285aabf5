"""Between OpenAI's shapes and the engine's: requests become tokens, and tokens become bodies."""

from batchmill.worker.frontend.endpoints.base import Prepared
from batchmill.worker.frontend.frontend import Frontend

__all__ = ["Frontend", "Prepared"]
