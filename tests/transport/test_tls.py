import asyncio
import ssl

import pytest
import trustme

from gateway.lab.http_client import HttpClient, chunks_of
from gateway.server.hosting import listen, url_of

pytestmark = pytest.mark.sockets


@pytest.mark.parametrize("size", [300_000, 400_000, 600_000])
async def test_a_slow_reader_gets_all_of_an_answer_that_ends_with_its_connection(size):
    authority, serving, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)

    def answer():
        with serving.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * size)

    with listen("127.0.0.1", 0) as listener, HttpClient() as client:
        answering, received = asyncio.create_task(asyncio.to_thread(answer)), 0
        async with client.stream("GET", url_of(listener, "https"), {}, tls=trusting) as reply:
            async for chunk in chunks_of(reply):
                received += len(chunk)
                await asyncio.sleep(0.06)
        await answering
    assert received == size
