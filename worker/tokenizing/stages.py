"""Reads how a tokenizer is put together."""

import json
from typing import Any


def steps_of(stage: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer, a pre-tokenizer or a decoder, as tokenizer.json has them."""
    if stage is None:
        return []
    described = json.loads(stage.__getstate__())
    if described["type"] != "Sequence":
        return [described]
    (steps,) = (value for value in described.values() if isinstance(value, list))
    return steps
