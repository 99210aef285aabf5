"""The labels among which an answer chooses, in a request's body and as a job's option."""

import csv
import json
from collections import Counter
from contextlib import suppress
from typing import Any

from batchmill.jobs.requests.errors import printable, shown

MAX_LABELS = 1000
MAX_LABEL_LENGTH = 256


def split_labels(text: str) -> list[Any]:
    """Read a JSON list, a label on each line, or one row of CSV. Raises ValueError."""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list):
            return listed
    if len(lines := text.strip().splitlines()) != 1:
        return [line.strip() for line in lines if line.strip()]
    try:
        return [
            cell.strip() for cell in next(csv.reader(lines, skipinitialspace=True, strict=True))
        ]
    except csv.Error:
        raise ValueError('has a stray quote; write a JSON list, such as ["a, b", "c"]') from None


def checked_labels(given: Any) -> list[str]:
    """Raises ValueError, with the rest of a sentence that starts with the field's name."""
    if not isinstance(given, list | tuple):
        raise ValueError(f"should be a list of labels, not {shown(given)}")
    if not 2 <= len(given) <= MAX_LABELS:
        raise ValueError(f"should list from 2 to {MAX_LABELS:,} labels, not {len(given):,}")
    labels = [str(label) if type(label) is int else label for label in given]
    for label in labels:
        if not isinstance(label, str) or printable(label) != label:
            raise ValueError(f"has {shown(label)}, which is not UTF-8 text")
        if not label.strip():
            raise ValueError("has an empty label")
        if len(label) > MAX_LABEL_LENGTH:
            raise ValueError(f"has {shown(label)}, which is over {MAX_LABEL_LENGTH} characters")
    repeated, count = Counter(label.strip() for label in labels).most_common(1)[0]
    if count > 1:
        raise ValueError(f"has {shown(repeated)} more than once")
    return labels
