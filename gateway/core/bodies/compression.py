"""Decompresses gzip and deflate, in steps small enough to bound both time and memory."""

import zlib
from collections.abc import Iterator

from gateway.core.bodies.chunks import Data, slices

_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_STEP_BYTES = 256 << 10  # memory bound


def decompress(raw: Data) -> Iterator[bytes]:
    """Yield the decompressed data. Raises zlib.error unless all of `raw` is gzip or deflate."""
    stream = zlib.decompressobj(_GZIP_OR_DEFLATE)
    for rest in slices(raw):
        while rest:
            if stream.eof:  # gzip allows several members in a row
                stream = zlib.decompressobj(_GZIP_OR_DEFLATE)
            yield stream.decompress(rest, _STEP_BYTES)
            rest = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise zlib.error("It ends too soon.")


def decompressed_start(raw: bytes) -> bytes:
    """Decompress enough of a body to see what it is. The result is empty unless it is gzip or deflate."""
    try:
        return next(decompress(raw), b"")
    except zlib.error:
        return b""
