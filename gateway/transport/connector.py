"""Opens connections to upstreams: names, IPv4 and IPv6, and TLS."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

import aiohappyeyeballs
from cachetools import TTLCache
from yarl import URL

from gateway.core import now
from gateway.core.failures import UpstreamFailed

P = TypeVar("P", bound=asyncio.Protocol)

_MAX_NAMES, _NAME_KEPT_S = 4096, 10.0  # a memory bound; and chosen: new connections rarely wait for DNS
_NEXT_ADDRESS_AFTER_S = 0.25  # RFC 8305

_Addresses = deque[aiohappyeyeballs.AddrInfoType]


class Unreachable(UpstreamFailed):
    def __init__(self, cause: str) -> None:
        super().__init__("upstream_unreachable", cause, sent=False)


class NoConnection(Unreachable):
    """None of the host's addresses accepted a connection."""


class NoTls(Unreachable):
    """The TLS handshake failed, or the certificate was refused."""


class Origin(NamedTuple):
    """Where a connection goes. Connections with the same one can stand in for each other."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    certified_name: str | None
    host_header: bytes


@lru_cache(4096)
def origin_of(base_url: str, tls: ssl.SSLContext | None = None, service: str | None = None) -> Origin:
    """`service` names a replica that is known by its address: a certificate is for the service, not for one pod."""
    url = URL(base_url)
    host, port, host_header = url.raw_host or "", url.port or 0, (url.host_port_subcomponent or "").encode()
    if url.scheme != "https":
        return Origin(host, port, None, None, host_header)
    name = (URL(f"//{service}").raw_host if service else None) or host
    return Origin(host, port, tls or _system_tls(), name.rstrip("."), host_header)


@cache
def _system_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Connector:
    def __init__(self) -> None:
        self._lookups = TTLCache[tuple[str, int], asyncio.Task[_Addresses]](_MAX_NAMES, _NAME_KEPT_S, now)
        _system_tls()  # reading the authorities takes tens of milliseconds, which no call should wait for

    async def connect(self, origin: Origin, protocol: Callable[[], P]) -> P:
        """Raises Failure."""
        loop = asyncio.get_running_loop()
        try:
            if not (addresses := await self._addresses(origin.host, origin.port)):
                raise Unreachable("The upstream's host name could not be resolved.")
            connected = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
            _, made = await loop.create_connection(
                protocol, sock=connected, ssl=origin.tls, server_hostname=origin.certified_name
            )
        except ssl.SSLCertVerificationError as error:
            raise NoTls(f"The upstream's certificate was refused: {error.verify_message.rstrip('.')}.") from None
        except ssl.SSLError:
            raise NoTls("The TLS handshake with the upstream failed.") from None
        except OSError:
            raise NoConnection("The upstream did not accept the connection.") from None
        return made

    async def _addresses(self, host: str, port: int) -> list[aiohappyeyeballs.AddrInfoType]:
        """Calls share one lookup, which goes on if they leave. Each starts at the next address, to spread the load."""
        if (lookup := self._lookups.get((host, port))) is None:
            lookup = self._lookups[host, port] = asyncio.create_task(self._look_up(host, port))
        addresses = await asyncio.shield(lookup)
        in_order = list(addresses)
        addresses.rotate(-1)
        return in_order

    async def _look_up(self, host: str, port: int) -> _Addresses:
        try:
            return deque(await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            self._lookups.pop((host, port), None)
            return deque()
