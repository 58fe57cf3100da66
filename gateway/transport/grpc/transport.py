"""Sends a call over gRPC, as raw bytes."""

import asyncio
import contextlib
import math

import grpc

from gateway.core import Call, Reply, now
from gateway.core.failures import UpstreamFailed
from gateway.core.grpc import as_headers, as_metadata, longest_message
from gateway.core.http import headers as h
from gateway.transport.grpc.channels import Channel, Channels, Target
from gateway.transport.grpc.ending import Rpc, ending_of
from gateway.transport.grpc.stream import MessageStream

_SEQUENCE_S = 300.0  # chosen: the longest that a request is left to run on for its sequence's sake


class GrpcTransport:
    """Returns a whole reply, or one whose stream has a message in each chunk."""

    def __init__(self) -> None:
        self._channels = Channels()
        self._running_on: set[asyncio.Task[None]] = set()

    async def __call__(self, call: Call) -> Reply:
        request, attempt, context = call.request, call.attempt, call.context
        url, host = attempt.url.removesuffix(request.path), h.first(request.headers, b"host")
        most_bytes = longest_message(context.buffer_usage.limit_bytes)
        channel = await self._channels.take(Target(url, attempt.pems, attempt.replica.host, host, most_bytes))
        try:
            rpc = _started(call, channel.channel, ends_at := _ends_at(call))
        except BaseException:
            channel.release()
            raise
        if context.is_unary:
            return await self._unary(call, rpc, channel, ends_at)
        stream = MessageStream(rpc, channel, ends_at, request if request.body is None else None)
        return stream.as_session() if context.is_session else await stream.as_answer(request)

    async def _unary(self, call: Call, rpc: Rpc, channel: Channel, ends_at: float) -> Reply:
        try:
            reply = await ending_of(rpc, channel, ends_at)
            reply.headers = as_headers(await rpc.initial_metadata())
            if (message := b"" if reply.is_error else await rpc) is None:
                raise UpstreamFailed("upstream_invalid", "The upstream answered OK with no message.")
            reply.body = message
            return reply
        finally:
            # Triton ends a whole sequence when one of its requests is cancelled.
            if call.request.sequence is not None and not rpc.done():
                self._running_on.add(task := asyncio.create_task(_run_on(rpc, channel)))
                task.add_done_callback(self._running_on.discard)
            else:
                rpc.cancel()
                channel.release()

    async def close(self) -> None:
        await self._channels.close()
        await asyncio.gather(*self._running_on, return_exceptions=True)


def _started(call: Call, channel: grpc.aio.Channel, ends_at: float) -> Rpc:
    request, context, own = call.request, call.context, call.context.time_left_header(now())
    metadata = as_metadata([*h.without(request.headers, own), *own.items()])
    timeout_s = None if ends_at == math.inf else max(ends_at - now(), 0)
    if request.body is None:
        return channel.stream_stream(request.path)(timeout=timeout_s, metadata=metadata)
    method: Rpc = channel.unary_unary(request.path) if context.is_unary else channel.unary_stream(request.path)
    return method(bytes(request.body.raw), timeout=timeout_s, metadata=metadata)


def _ends_at(call: Call) -> float:
    """The upstream's grpc-timeout. It ends all of a call, so it is the allowance only if that covers as much."""
    context = call.context
    if context.observed or (context.is_charged_to_first_token and not context.is_unary):
        return context.caller_leaves_at
    if call.request.sequence is not None:
        return now() + _SEQUENCE_S
    return min(context.deadline_at, context.caller_leaves_at)


async def _run_on(rpc: Rpc, channel: Channel) -> None:
    try:
        with contextlib.suppress(grpc.RpcError):
            await rpc
    finally:
        channel.release()
