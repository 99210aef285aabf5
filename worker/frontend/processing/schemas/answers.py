"""The check of a finished choice against the schemas of its request."""

from typing import Any

from batchmill.jobs.endpoints.generation import GenerationRequest


def check_choice(request: GenerationRequest, choice: dict[str, Any], text: str) -> None:
    """Raises RequestFailed. `text` is what the model wrote, for a choice with no `message`."""
