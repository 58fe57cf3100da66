"""gzip and deflate, in steps small enough to bound both time and memory."""

import zlib
from collections.abc import Iterator

from gateway.core.bodies.chunks import Data, slices

_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_STEP_BYTES = 256 << 10


def decompress(raw: Data) -> Iterator[bytes]:
    """Raises zlib.error unless all of it is one or the other."""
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
    """Enough to see what it is; empty if it is neither."""
    try:
        return next(decompress(raw), b"")
    except zlib.error:
        return b""
