"""Which protocol and which connection a request may take."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

from gateway.core import Call, Outcome, Reply, WireProtocol, now
from gateway.core.failures import UpstreamFailed
from gateway.transport import connection_reuse
from gateway.transport.connector import Connector, Origin, origin_of
from gateway.transport.http1.connection import Connection
from gateway.transport.http1.exchange import Exchange
from gateway.transport.http1.pool import Pool
from gateway.transport.http1.request import framed, handshake
from gateway.transport.http1.response import ResponseReader
from gateway.transport.http1.websocket import WebSocket
from gateway.upstreams.per_replica import PerReplica

if TYPE_CHECKING:  # gRPC is an extra
    from gateway.transport.grpc.transport import GrpcTransport


class Transport:
    """Returns at the response's head. What has not come by then is the reply's stream."""

    def __init__(self) -> None:
        self._connector, self._pooled, self._handed_over = Connector(), Pool(), Pool(connection_reuse.WINDOW_S)
        self._reuses = PerReplica(connection_reuse.ConnectionReuse)
        self._grpc: GrpcTransport | None = None

    async def __call__(self, call: Call) -> Reply:
        if (wire := call.context.wire) is WireProtocol.GRPC:
            self._grpc = self._grpc or _new_grpc_transport()
            return await self._grpc(call)
        attempt, query, pool = call.attempt, call.request.query, None
        scheme, _, host, path = attempt.url.split("/", 3)
        origin = origin_of(f"{scheme}//{host}", attempt.tls, attempt.replica.host)
        target = f"/{path}?{query}" if query else f"/{path}"
        if wire is WireProtocol.WEBSOCKET:
            session = WebSocket(await self._connector.connect(origin, Connection))
            return await session.open(handshake(call, target, origin.host_header), call.request)
        # An upstream may close an idle connection just as a request goes out, and nothing shows whether
        # it read that request. So only a call that may be sent twice takes a pooled connection.
        if call.request.repeatable:
            pool = self._pooled
            if (connection := pool.take(origin)) is not None:
                try:
                    return await _send(call, connection, origin, target, pool)
                except UpstreamFailed as failure:
                    if failure.code != "upstream_closed":
                        raise
                call.trace.decide("resend", "the upstream closed an idle connection")
                pool = None
        elif call.branch.was_queued:  # a worker would be idle while it connects
            state = self._reuses[attempt.replica]
            if state.is_trusted or state.starts_trial(now()):
                return await self._hand_over(call, origin, target, state)
        return await _send(call, await self._connector.connect(origin, Connection), origin, target, pool)

    async def _hand_over(
        self, call: Call, origin: Origin, target: str, state: connection_reuse.ConnectionReuse
    ) -> Reply:
        is_trial, idle = not state.is_trusted, self._handed_over.take(origin)
        connection = idle or await self._connector.connect(origin, Connection)
        try:
            reply = await _send(call, connection, origin, target, self._handed_over)
        except UpstreamFailed as failure:
            if idle is not None and failure.code == "upstream_closed":
                state.saw_lost_request()
            raise

        def look() -> None:
            state.saw_trial(stayed_open=connection.is_open)

        def watch(_: Outcome) -> None:
            asyncio.get_running_loop().call_later(connection_reuse.WATCH_S, look)

        if is_trial:
            reply.on_close(watch)
        return reply

    async def close(self) -> None:
        self._pooled.close()
        self._handed_over.close()
        if self._grpc is not None:
            await self._grpc.close()


def _new_grpc_transport() -> "GrpcTransport":
    from gateway.transport.grpc.transport import GrpcTransport

    return GrpcTransport()


def _send(call: Call, connection: Connection, origin: Origin, target: str, pool: Pool | None) -> Awaitable[Reply]:
    """With no pool, the connection is closed afterwards."""
    try:
        start, rest = framed(call, target, origin.host_header, closes=pool is None)
    except Exception:
        connection.transport.close()
        raise
    keep = None if pool is None else partial(pool.keep, origin)
    return Exchange(connection, ResponseReader(call.request.method), keep).send(start, rest)
