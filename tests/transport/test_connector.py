import asyncio
import socket

import pytest

from gateway.core.failures import Failure
from gateway.transport.connector import Connector, origin_of
from gateway.transport.http1.connection import Connection
from tests.support.ports import free_port

pytestmark = pytest.mark.sockets


def resolving_to(monkeypatch, *ports):
    """Makes the name `models` resolve to these ports of loopback, and returns the list of lookups."""
    lookups, loop = [], asyncio.get_running_loop()
    real = loop.getaddrinfo

    async def getaddrinfo(_loop, host, *arguments, **options):
        if host != "models":
            return await real(host, *arguments, **options)
        lookups.append(host)
        if not ports:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]

    monkeypatch.setattr(type(loop), "getaddrinfo", getaddrinfo)
    return lookups


async def peer_of(connector, url):
    transport = (await connector.connect(origin_of(url), Connection)).transport
    peer = transport.get_extra_info("peername")
    transport.abort()
    return peer[:2]


async def test_one_lookup_serves_many_connections_which_take_turns_among_the_addresses_that_work(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        connector, addresses = Connector(), [each.getsockname() for each in (first, second)]
        lookups = resolving_to(monkeypatch, free_port(), *(port for _, port in addresses))
        peers = await asyncio.gather(*(peer_of(connector, "http://models") for _ in range(6)))
    assert (set(peers), lookups) == (set(addresses), ["models"])


async def test_a_failed_lookup_is_named_and_not_remembered(monkeypatch):
    connector, lookups = Connector(), resolving_to(monkeypatch)
    for _ in range(2):
        with pytest.raises(Failure, match="could not be resolved") as raised:
            await peer_of(connector, "http://models")
    assert not raised.value.sent and len(lookups) == 2


@pytest.mark.parametrize(
    ("url", "service", "expected"),
    [
        ("http://[::1]:8000", None, ("::1", 8000, None, b"[::1]:8000")),
        ("http://bücher.example", None, ("xn--bcher-kva.example", 80, None, b"xn--bcher-kva.example")),
        ("https://10.0.0.7:8443", "vllm.models.:8443", ("10.0.0.7", 8443, "vllm.models", b"10.0.0.7:8443")),
    ],
)
def test_an_origin_has_the_address_the_certificates_name_and_the_host_header(url, service, expected):
    origin = origin_of(url, None, service)
    assert (origin.host, origin.port, origin.certified_name, origin.host_header) == expected
