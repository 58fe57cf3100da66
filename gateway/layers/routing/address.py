"""Points an attempt at its replica, with that upstream's own credentials and no other's."""

from yarl import URL

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure
from gateway.core.http.credentials import is_credential, without_credentials
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.trace import Output
from gateway.plan.schema.plan import Upstream
from gateway.protocols.http.protocol import HttpProtocol
from gateway.upstreams.membership import Membership


def address(inner: Service, protocol: HttpProtocol, members: Membership, upstream: Upstream) -> Service:
    own_headers = [(name.lower().encode(), value.encode()) for name, value in upstream.headers.items()]
    own_names, passed_names = {name for name, _ in own_headers}, {n.lower().encode() for n in upstream.pass_headers}
    has_credentials, tls = upstream.has_credentials, None if upstream.tls is None else upstream.tls.context

    def is_withheld(name: bytes) -> bool:
        return name in own_names or (has_credentials and is_credential(name) and name not in passed_names)

    async def addressed(call: Call) -> Reply:
        replica = call.replica
        assert replica is not None
        output = call.trace.output = call.output or Output()
        url = protocol.locate(replica.url, call.path)
        callers = [pair for pair in call.headers if not is_withheld(pair[0])] if own_names else call.headers
        if has_credentials and call.query:
            call = call._replace(query=without_credentials(call.query))
        sent_headers = callers + own_headers
        output.has_callers_key = not has_credentials and any(is_credential(name) for name, _ in callers)
        if replica.host is not None and b"host" not in own_names:
            sent_headers.append((b"host", (URL(f"//{replica.host}").host_port_subcomponent or "").encode()))

        is_work = not call.trace.is_side_call

        def release(_: Outcome | None = None) -> None:
            replica.in_flight -= 1
            replica.load -= is_work

        replica.in_flight += 1
        if is_work:
            replica.load += 1
            members.states[replica].last_used_at = now()
        try:
            reply = await inner(call._replace(url=url, tls=tls, headers=sent_headers, output=output))
        except BaseException as error:
            release()
            if isinstance(error, Failure):
                error.output = output
            raise
        reply.output = output
        if reply.status == 200 and reply.stream is None:
            protocol.learn(replica.traits, call, reply.body)
        if reply.status == 200:
            for stored_id in filter(None, (call.stored_id, protocol.stored_as(call, reply.body))):
                members.stored_on[stored_id] = replica
        if reply.stream is None:
            release()
        else:
            reply.on_close(release)
        return reply

    return addressed
