"""Which connection a request may take."""

import asyncio
from functools import lru_cache
from ssl import SSLContext

import aiohttp
from yarl import URL

from gateway.core import Call, Outcome, Reply, now
from gateway.core.failures import UpstreamFailed
from gateway.transport import connection_reuse
from gateway.transport.exchange import Exchange, Origin
from gateway.upstreams.per_replica import PerReplica

_KEEP_ALIVE_S = 4.0  # vLLM, SGLang and Qdrant close idle connections after 5 s


class Transport:
    """Returns at the response's head. What has not come by then is the reply's stream."""

    def __init__(self) -> None:
        self._pooled = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        self._handed_over = aiohttp.TCPConnector(limit=0, keepalive_timeout=connection_reuse.WINDOW_S)
        self._fresh = aiohttp.TCPConnector(limit=0, force_close=True)
        self._reuses = PerReplica(connection_reuse.ConnectionReuse)
        self._origin = lru_cache(4096)(_origin)

    def _exchange(self, call: Call) -> Exchange:
        attempt, query = call.attempt, call.request.query
        scheme, _, host, path = attempt.url.split("/", 3)
        origin = self._origin(scheme, host, attempt.tls, attempt.replica.host)
        return Exchange(call, origin, f"/{path}?{query}" if query else f"/{path}")

    async def __call__(self, call: Call) -> Reply:
        # An upstream may close an idle connection just as a request goes out, and nothing shows whether
        # it read that request. So only a call that may be sent twice takes a pooled connection.
        if call.request.repeatable:
            exchange = self._exchange(call)
            try:
                return await exchange.through(self._pooled)
            except UpstreamFailed as failure:
                if not (exchange.is_reuse and failure.code == "upstream_closed"):
                    raise
            call.trace.decide("resend", "the upstream closed an idle connection")
        elif call.branch.was_queued:  # a worker would be idle while it connects
            state = self._reuses[call.attempt.replica]
            if state.is_trusted or state.starts_trial(now()):
                return await self._hand_over(call, state)
        return await self._exchange(call).through(self._fresh)

    async def _hand_over(self, call: Call, state: connection_reuse.ConnectionReuse) -> Reply:
        exchange, is_trial = self._exchange(call), not state.is_trusted
        try:
            reply = await exchange.through(self._handed_over)
        except UpstreamFailed as failure:
            if exchange.is_reuse and failure.code == "upstream_closed":
                state.saw_lost_request()
            raise

        def look() -> None:
            state.saw_trial(stayed_open=exchange.is_connected())

        def watch(_: Outcome) -> None:
            asyncio.get_running_loop().call_later(connection_reuse.WATCH_S, look)

        if is_trial:
            reply.on_close(watch)
        return reply

    async def aclose(self) -> None:
        for connector in (self._pooled, self._handed_over, self._fresh):
            await connector.close()


def _origin(scheme: str, host: str, tls: SSLContext | None, service: str | None) -> Origin:
    url, loop = URL(f"{scheme}//{host}"), asyncio.get_running_loop()
    # A certificate is for the service's name, not for the address of one of its pods.
    name = URL(f"//{service}").raw_host if service and url.scheme == "https" else None
    request = aiohttp.ClientRequest("GET", url, loop=loop, ssl=tls or True, server_hostname=name)
    return Origin(request, request.headers["host"].encode())
