"""Points an attempt at its replica, with that upstream's own credentials and no other's."""

from collections.abc import Mapping
from ssl import SSLContext

from yarl import URL

from gateway.core import headers as h
from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.trace import Output
from gateway.dialects.http import Dialect
from gateway.policy.pool import Pool


def address(
    inner: Service, dialect: Dialect, pool: Pool, headers: Mapping[str, str], tls: SSLContext | None
) -> Service:
    own_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    own_names = {name for name, _ in own_headers}

    async def addressed(call: Call) -> Reply:
        replica = call.replica
        assert replica is not None
        output = call.trace.output = call.output or Output()
        url = dialect.locate(replica.url, call.path)
        sent_headers = h.without(call.headers, own_names) + own_headers
        if replica.host is not None and b"host" not in own_names:
            sent_headers.append((b"host", (URL(f"//{replica.host}").host_port_subcomponent or "").encode()))

        is_work = not call.trace.is_side_call

        def release(_: Outcome | None = None) -> None:
            replica.in_flight -= 1
            replica.load -= is_work

        replica.in_flight += 1
        if is_work:
            replica.load += 1
            pool.standings[replica].last_used_at = now()
        try:
            reply = await inner(call._replace(url=url, tls=tls, headers=sent_headers, output=output))
        except BaseException as error:
            release()
            if isinstance(error, Failure):
                error.output = output
            raise
        reply.output = output
        if reply.status == 200 and reply.stream is None:
            dialect.learn(replica.traits, call, reply.body)
        if reply.stream is None:
            release()
        else:
            reply.on_close(release)
        return reply

    return addressed
