"""Reads a small request body whole, under the deadline, and lets any other flow through."""

import asyncio

from gateway.core import headers as h
from gateway.core.body import MAX_PARSED_BYTES, Body
from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Fault, TimedOut
from gateway.core.reply import Reply
from gateway.dialects import paths
from gateway.dialects.http import Dialect

# Even with no time left, a fallback needs the body to answer in the shape that was asked for.
_LEAST_WAIT_S = 0.025


def intake(inner: Service, dialect: Dialect, idempotent: list[str]) -> Service:
    async def taken_in(call: Call) -> Reply:
        raw = await _small_body(call) if _is_worth_holding(call, dialect) else None
        if raw is None:
            if max(call.upload.size, call.upload.declared_size or 0) > MAX_PARSED_BYTES:
                call.trace.decide("unread", "a body over 1 MB is forwarded as it is")
            return await inner(call)
        call = call._replace(body=Body(raw, opaque=h.is_compressed(call.headers)))
        repeatable = dialect.is_repeatable(call) or paths.matches(call.route, idempotent)
        return await inner(call._replace(repeatable=repeatable))

    return taken_in


def _is_worth_holding(call: Call, dialect: Dialect) -> bool:
    size = call.upload.declared_size
    return dialect.wants_whole_body(call) if size is None else size <= MAX_PARSED_BYTES


async def _small_body(call: Call) -> bytes | None:
    give_up_at = None if call.trace.observed else max(call.deadline_at, now() + _LEAST_WAIT_S)
    try:
        async with asyncio.timeout_at(give_up_at):
            return await call.upload.whole(MAX_PARSED_BYTES)
    except TimeoutError:
        cause = f"The request's body stalled after {call.upload.size} bytes."
        raise TimedOut("upload_stalled", cause, Fault.CALLER, sent=False) from None
