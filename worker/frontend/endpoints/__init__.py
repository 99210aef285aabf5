"""The worker's half of each endpoint. `jobs.endpoints` has the other, under the same URL."""

from typing import Any

from batchmill.worker.frontend.endpoints.base import EndpointHandler
from batchmill.worker.frontend.endpoints.chat import ChatHandler
from batchmill.worker.frontend.endpoints.completions import CompletionHandler
from batchmill.worker.frontend.endpoints.embeddings import EmbeddingHandler
from batchmill.worker.frontend.endpoints.responses import ResponsesHandler
from batchmill.worker.frontend.endpoints.scores import RerankHandler, ScoreHandler

HANDLERS: list[type[EndpointHandler[Any]]] = [
    ChatHandler,
    CompletionHandler,
    EmbeddingHandler,
    ResponsesHandler,
    RerankHandler,
    ScoreHandler,
]
