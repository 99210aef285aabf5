"""Room for llguidance, which recurses along a chain of references and would overflow a stack of
the ordinary size."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

MAX_FORMAT_LENGTH = 1 << 18
_STACK_BYTES = 2048 * MAX_FORMAT_LENGTH


def on_deep_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            result = thread.submit(work)
        finally:
            threading.stack_size(usual)
    return result.result()
