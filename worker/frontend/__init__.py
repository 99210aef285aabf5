"""Between OpenAI's shapes and the engine's: requests become tokens, and tokens become bodies."""

from batchmill.worker.frontend.frontend import Frontend
from batchmill.worker.frontend.prepared import Prepared

__all__ = ["Frontend", "Prepared"]
