"""Ports for programs that must be told one in advance."""

import itertools
import os

from gateway.server.hosting import CannotListen, listen

# Below those that the system hands out, so that no other socket takes one before its program starts, or starts again.
_candidates = (20_000 + number % 12_000 for number in itertools.count(os.getpid() * 200))


def free_port():
    for port in _candidates:
        try:
            listen("127.0.0.1", port).close()
        except CannotListen:
            continue
        return port
    raise AssertionError
