"""Sets the X-Forwarded headers on calls to the application. Those from a trusted proxy are kept."""

from functools import lru_cache
from ipaddress import ip_address, ip_network

from gateway.core.http import headers as h
from gateway.server.caller import Caller

_FORWARDED_FOR = b"x-forwarded-for"
_CLAIMS = (b"x-forwarded-", b"forwarded", b"x-real-ip")


def with_origin(headers: h.Headers, caller: Caller, prefix: str, trusted_proxies: tuple[str, ...]) -> h.Headers:
    address = caller.peer.address
    if not _is_among(address, trusted_proxies):
        # A WSGI server reads an underscore as a hyphen.
        headers = [pair for pair in headers if not pair[0].replace(b"_", b"-").startswith(_CLAIMS)]
    own = {
        b"x-forwarded-host": h.first(caller.head.headers, b"host"),
        b"x-forwarded-proto": caller.peer.scheme.encode(),
        h.FORWARDED_PREFIX: prefix.encode(),
    }
    added = [(name, value) for name, value in own.items() if value and h.first(headers, name) is None]
    hops = b", ".join([*h.every(headers, _FORWARDED_FOR), address.encode()])
    return h.replaced(headers, _FORWARDED_FOR, hops) + added


@lru_cache(1024)
def _is_among(address: str, networks: tuple[str, ...]) -> bool:
    try:
        peer = ip_address(address.removeprefix("::ffff:"))  # an IPv4 caller of an IPv6 socket
    except ValueError:
        return False
    return any(peer in ip_network(network) for network in networks)
