"""Sends each attempt to the least busy replica, with that upstream's own credentials."""

import zlib
from collections.abc import Mapping

from gateway.core import headers as h
from gateway.core.call import Call, Replica, Service
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.dialects.http import Dialect


def balance(inner: Service, dialect: Dialect, replicas: list[Replica], headers: Mapping[str, str]) -> Service:
    own_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    own_names = {name for name, _ in own_headers}
    turn = 0

    def choose(call: Call) -> Replica:
        nonlocal turn
        if len(replicas) == 1:
            return replicas[0]
        if (key := dialect.affinity(call)) is not None:
            return replicas[zlib.crc32(key) % len(replicas)]
        turn = (turn + 1) % len(replicas)
        return min(replicas[turn:] + replicas[:turn], key=lambda replica: replica.in_flight)

    async def balanced(call: Call) -> Reply:
        replica = choose(call)
        url = dialect.locate(replica.url, call.path)
        sent_headers = h.without(call.headers, own_names) + own_headers

        def release(_: Outcome | None = None) -> None:
            replica.in_flight -= 1

        replica.in_flight += 1
        try:
            reply = await inner(call._replace(replica=replica, url=url, headers=sent_headers))
        except BaseException:
            release()
            raise
        if reply.stream is None:
            release()
        else:
            reply.on_close(release)
        return reply

    return balanced
