"""Logs: one JSON object a line for fleets, plain sentences for people.

Fields hold ids, counts and codes. Prompts, answers and the messages that may quote them stay out.
"""

import json
import logging
import sys
import threading
import traceback
from datetime import UTC, datetime

_log = logging.getLogger("batchmill")


def info(event: str, message: str, **fields: object) -> None:
    _log.info(message, extra={"fields": {"event": event, **fields}})


def warning(event: str, message: str, **fields: object) -> None:
    _log.warning(message, extra={"fields": {"event": event, **fields}})


def fault(event: str, message: str, **fields: object) -> None:
    """Log the exception being handled, which is a bug."""
    _log.exception(message, extra={"fields": {"event": event, **fields}})


def use_json(**context: object) -> None:
    """Log to stderr, with `context` in every line."""
    _install(_JsonFormatter(context), logging.INFO)
    threading.excepthook = lambda _: fault("thread_fault", "A thread failed.")


def use_sentences() -> None:
    _install(logging.Formatter("%(message)s"), logging.WARNING)


def _install(formatter: logging.Formatter, level: int) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    _log.setLevel(level)


class _JsonFormatter(logging.Formatter):
    def __init__(self, context: dict[str, object]) -> None:
        super().__init__()
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **getattr(record, "fields", {"event": record.name}),
            "message": record.getMessage(),
            **self._context,
        }
        if record.exc_info and record.exc_info[0]:  # its type and place, but not its text
            line["exception"] = record.exc_info[0].__name__
            frames = traceback.extract_tb(record.exc_info[2])
            line["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return json.dumps(line, default=str)
