"""Downloads, a block at a time."""

import re
from collections.abc import Generator
from itertools import chain
from typing import BinaryIO
from urllib.parse import quote

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

BLOCK_BYTES = 1 << 20
Blocks = Generator[bytes, None, None]


class Download(StreamingResponse):
    """A file that a browser saves and never displays, whatever it holds.

    Damage is often known only at the end, so each block is held back until the next is read. A
    small file then gets an error, and a large one a reply that the caller sees to be cut short.
    """

    def __init__(self, blocks: Blocks, filename: str, size: int | None = None) -> None:
        plain = re.sub(r"[^\w.-]", "_", filename, flags=re.ASCII)
        names = f"filename=\"{plain}\"; filename*=UTF-8''{quote(filename, safe='')}"
        headers = {"content-disposition": f"attachment; {names}"}
        if size is not None:
            headers["content-length"] = str(size)
        content = _held_back(blocks)
        first = next(content)
        super().__init__(chain([first], content), 200, headers, "application/octet-stream")
        self._blocks = blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._blocks.close()  # frees the store's connection if the caller hung up


def _held_back(blocks: Blocks) -> Blocks:
    held = next(blocks, b"")
    for block in blocks:
        yield held
        held = block
    yield held


def blocks_of(stream: BinaryIO) -> Blocks:
    with stream:
        while block := stream.read(BLOCK_BYTES):
            yield block
