"""Reads a small request body whole, under the deadline, and lets any other flow through."""

import asyncio

from gateway.core import headers as h
from gateway.core.body import MAX_PARSED_BYTES, Body
from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import upload_stalled
from gateway.core.outline import outline
from gateway.core.reply import Reply
from gateway.dialects import paths
from gateway.dialects.http import Dialect

_END_BYTES = 1 << 16
# With no time left, a fallback still needs the body to answer in the shape that was asked for.
_NO_TIME_S = 0.002
_WAIT_WITH_NO_TIME_S = 0.025


def intake(inner: Service, dialect: Dialect, idempotent: list[str]) -> Service:
    async def taken_in(call: Call) -> Reply:
        trace = call.trace
        call = await (_read if call.upload.complete or trace.observed else _read_in_time)(call, dialect)
        trace.read_at = now()
        repeatable = call.body is not None and (dialect.is_repeatable(call) or paths.matches(call.route, idempotent))
        return await inner(call._replace(repeatable=repeatable))

    return taken_in


async def _read_in_time(call: Call, dialect: Dialect) -> Call:
    give_up_at = now() + _WAIT_WITH_NO_TIME_S if call.trace.allowance_s < _NO_TIME_S else call.deadline_at
    try:
        async with asyncio.timeout_at(give_up_at):
            return await _read(call, dialect)
    except TimeoutError:
        raise upload_stalled(call.upload.size) from None


async def _read(call: Call, dialect: Dialect) -> Call:
    upload, is_compressed = call.upload, h.is_compressed(call.headers)
    if upload.declared_size is None and not dialect.wants_whole_body(call):
        return call
    if (raw := await upload.whole(MAX_PARSED_BYTES)) is not None:
        return call._replace(body=Body(raw, opaque=is_compressed), sequence=dialect.sequence(call, raw))
    call.trace.decide("unread", "a body over 1 MB is forwarded as it is")
    if dialect.has_sequences:
        chunks = await upload.all_chunks()
        call = call._replace(sequence=dialect.sequence(call, _start(chunks) + (b"" if is_compressed else _end(chunks))))
    if is_compressed or call.trace.observed or dialect.generation(call) is None:
        return call
    return call._replace(outline=outline(await upload.all_chunks()))


def _start(chunks: list[bytes]) -> bytes:
    kept = bytearray()
    for chunk in chunks:
        if len(kept) < _END_BYTES:
            kept += chunk[:_END_BYTES]
    return bytes(kept)


def _end(chunks: list[bytes]) -> bytes:
    kept = b""
    for chunk in reversed(chunks):
        if len(kept) < _END_BYTES:
            kept = chunk[-_END_BYTES:] + kept
    return kept
