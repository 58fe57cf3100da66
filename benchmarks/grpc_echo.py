"""A gRPC upstream that answers every call with 4 KB at once. With a second port, it relays calls there instead.

The relay is the least that a proxy on grpc.aio can do, so it shows the library's share of the gateway's cost.
"""

import sys
from functools import partial
from typing import Any

import grpc

from gateway.cli.common import run_async

_ANSWER = bytes(4096)


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, upstream: Any) -> None:
        self._upstream = upstream

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.unary_unary_rpc_method_handler(partial(self._answer, handler_call_details.method))

    async def _answer(self, method: str, message: bytes, _: object) -> Any:
        return _ANSWER if self._upstream is None else await self._upstream.unary_unary(method)(message, timeout=10)


async def _serve(port: str, upstream_port: str | None = None) -> None:
    upstream = grpc.aio.insecure_channel(f"127.0.0.1:{upstream_port}") if upstream_port else None
    server = grpc.aio.server(handlers=[_Handler(upstream)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    run_async(_serve(*sys.argv[1:]))
