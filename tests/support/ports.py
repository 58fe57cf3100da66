"""Ports for programs that must be told one in advance, and for servers that are meant to be absent."""

import atexit
import contextlib
import itertools
import os
import socket

from gateway.server.hosting import CannotListen, listen

# Below those that the system hands out, so that a listener on port 0 or a connection never takes one.
_candidates = (20_000 + number % 12_000 for number in itertools.count(os.getpid() * 200))


def free_port(count=1):
    """The first of `count` ports in a row that nothing listens on, and that no other test will be given."""
    while True:
        first = next(_candidates)
        with contextlib.suppress(OSError, CannotListen), contextlib.ExitStack() as claims:
            for port in range(first, first + count):
                # The UDP port of the same number stays bound, as a claim that other test processes see.
                claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                listen("127.0.0.1", port).close()
            atexit.register(claims.pop_all().close)
            return first


def absent_url():
    """Connections to it are refused."""
    return f"http://127.0.0.1:{free_port()}"
