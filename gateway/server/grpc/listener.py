"""Takes gRPC calls on one port."""

import asyncio
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from gateway.core.attempt import Pems
from gateway.core.grpc import MAX_METADATA_BYTES, Code, status_trailers
from gateway.server.caller import ConnectionLimit, Peer, Serve
from gateway.server.grpc.call import Context, GrpcCall, set_status
from gateway.server.hosting import KEEP_ALIVE_S, CannotListen

_ENDLESS_S = 1e6  # the gateway's own drain decides how long calls may go on
# The library leaves a cycle as each call begins, and many of them would take half a second to collect. Chosen: the
# youngest objects are collected in about 2 ms, and the older ones as seldom as without gRPC.
_GC_THRESHOLDS = 2000, 150
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or two gateways could share a port unnoticed
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.max_connection_idle_ms", KEEP_ALIVE_S * 1000),
    ("grpc.keepalive_time_ms", 300_000),  # chosen: frees the streams of a caller that has vanished
    ("grpc.http2.max_ping_strikes", 0),  # a client may ping as often as its own server would let it
)


class GrpcListener(grpc.GenericRpcHandler):
    def __init__(
        self,
        address: str,
        serve: Serve,
        limit: ConnectionLimit,
        max_message_bytes: int,
        max_connections: int,
        latest_pems: Callable[[], Pems] | None,
    ) -> None:
        """Opens the port, where callers wait until `run`. Raises CannotListen."""
        limits = (
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.max_allowed_incoming_connections", max_connections),
        )
        self._server = grpc.aio.server(handlers=[self], options=[*_OPTIONS, *limits])
        self._serve, self._limit = serve, limit
        try:
            if latest_pems is None:
                port = self._server.add_insecure_port(address)
            else:
                port = self._server.add_secure_port(address, _credentials(latest_pems))
        except RuntimeError:
            raise CannotListen(f"Cannot listen for gRPC on {address}.") from None
        self._peer = Peer("", "https" if latest_pems else "http", port)
        self._is_stopping, self._is_forced = asyncio.Event(), asyncio.Event()
        self.has_started = False

    def retire_connections(self) -> None:
        """gRPC's clients move on by themselves when `stop` sends them GOAWAY."""

    def stop(self, *, at_once: bool = False) -> None:
        self._is_stopping.set()
        if at_once:
            self._is_forced.set()

    async def run(self) -> None:
        """Serves until `stop`, and returns when its calls have ended."""
        server = self._server
        gc.set_threshold(*_GC_THRESHOLDS)
        await server.start()
        self.has_started = True
        try:
            await self._is_stopping.wait()
            endings = asyncio.create_task(server.stop(_ENDLESS_S)), asyncio.create_task(self._is_forced.wait())
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            endings[1].cancel()
        finally:
            await server.stop(None)
        await endings[0]

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.stream_stream_rpc_method_handler(partial(self._take, handler_call_details.method))

    async def _take(self, method: str, _messages: object, context: Context) -> None:
        """One connection carries many calls, so each counts as a connection."""
        limit = self._limit
        if limit.open >= limit.most:
            set_status(context, status_trailers(Code.RESOURCE_EXHAUSTED, limit.cause))
            limit.count_refusal("too_many_connections")
            return
        limit.open += 1
        try:
            self._serve(call := GrpcCall(method, context, self._peer))
            await call.send_answer()
        finally:
            limit.open -= 1


def _credentials(latest_pems: Callable[[], Pems]) -> grpc.ServerCredentials:
    in_use = latest_pems()

    def renewed() -> Any:  # None keeps the one in use
        nonlocal in_use
        before, in_use = in_use, latest_pems()
        return None if in_use == before else _configuration(in_use)

    return grpc.dynamic_ssl_server_credentials(_configuration(in_use), renewed)


def _configuration(pems: Pems) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(pems.key or b"", pems.cert or b"")])
