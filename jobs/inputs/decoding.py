"""From a file's bytes, compressed or in any Unicode encoding, to chunks of UTF-8."""

import codecs
import gzip
import re
import zlib
from itertools import chain
from typing import BinaryIO, cast

from batchmill.jobs.inputs.items import InputError
from batchmill.jobs.streams import Chunks, Readable, as_file, chunks_of, is_seekable

_GZIP = b"\x1f\x8b"
PARQUET = b"PAR1\x15"

# Tried in order. With no byte-order mark, the zeros among the first letters give it away.
_WIDE_ENCODINGS = {
    "utf-32-le": re.compile(rb"\xff\xfe\0\0|(?:[^\0]\0\0\0){2}"),
    "utf-32-be": re.compile(rb"\0\0\xfe\xff|(?:\0\0\0[^\0]){2}"),
    "utf-16-le": re.compile(rb"\xff\xfe|(?:[^\0]\0){3}"),
    "utf-16-be": re.compile(rb"\xfe\xff|(?:\0[^\0]){3}"),
}
_OTHER_FORMATS = {
    "a zip archive or an Excel workbook": re.compile(rb"PK\x03\x04"),
    "an old Office document": re.compile(rb"\xd0\xcf\x11\xe0"),
    "an Arrow or Feather file": re.compile(rb"ARROW1\0\0"),
    "an Avro file": re.compile(rb"Obj\x01"),
    "a PDF": re.compile(rb"%PDF-"),
    "a tar archive": re.compile(rb".{257}ustar(?:\x0000|  \0)", re.DOTALL),
    "compressed with bzip2": re.compile(rb"BZh\d1AY"),
    "compressed with xz": re.compile(rb"\xfd7zXZ"),
    "compressed with zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
}


def peek(chunks: Chunks, size: int) -> tuple[bytes, Chunks]:
    """The first `size` bytes, or all if there are fewer, and the chunks from their start again."""
    taken = bytearray()
    while len(taken) < size and (chunk := next(chunks, None)) is not None:
        taken += chunk
    return bytes(taken[:size]), chain([bytes(taken)], chunks)


def seekable_parquet(stream: Readable) -> BinaryIO | None:
    """The stream, still at its start, if it is an uncompressed Parquet file that can seek."""
    file = cast("BinaryIO", stream)
    if not is_seekable(stream) or file.tell():
        return None
    is_parquet = file.read(len(PARQUET)) == PARQUET
    file.seek(0)
    return file if is_parquet else None


def utf8_chunks(stream: Readable) -> Chunks:
    """The stream's text with no byte-order mark. Bytes that are not UTF-8 pass through, so that
    they fail their own line and no other. So does a Parquet file."""
    head, chunks = peek(chunks_of(stream), 512)
    for _ in range(2):  # some uploaders compress a .gz again
        if head.startswith(_GZIP):
            head, chunks = peek(_gunzip(chunks), 512)
    if head.startswith(_GZIP):
        raise InputError("it is compressed more than twice.")
    if head.startswith(PARQUET):
        return chunks
    for kind, magic in _OTHER_FORMATS.items():
        if magic.match(head):
            advice = "give Parquet, or JSONL, JSON, CSV or TSV, plain or gzipped"
            raise InputError(f"it is {kind}; {advice}.")
    for encoding, start in _WIDE_ENCODINGS.items():
        if start.match(head):
            _, chunks = peek(_transcode(chunks, encoding), 512)
            break
    return chain([re.sub(rb"\A(?:\xef\xbb\xbf)+", b"", next(chunks))], chunks)


def _gunzip(chunks: Chunks) -> Chunks:
    try:
        yield from chunks_of(gzip.GzipFile(fileobj=as_file(chunks)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"its gzip data is damaged or cut short ({error}).") from None


def _transcode(chunks: Chunks, encoding: str) -> Chunks:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        reason = f"it starts as {encoding.upper()} but is not ({error.reason}); save it as UTF-8."
        raise InputError(reason) from None
