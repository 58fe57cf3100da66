"""Points an attempt at its replica, with that upstream's own credentials and no other's."""

from dataclasses import replace

from yarl import URL

from gateway.core import Call, Outcome, Reply, Service, WireProtocol, now
from gateway.core.failures import Failure
from gateway.core.http.credentials import is_credential, without_credentials, without_secret_subprotocols
from gateway.layers.site import Site, Traffic


def address(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol
    members, upstream = site.replica_set.members, site.replica_set.planned
    own_headers = [(name.lower().encode(), value.encode()) for name, value in upstream.headers.items()]
    own_names, passed_names = {name for name, _ in own_headers}, {n.lower().encode() for n in upstream.pass_headers}
    has_credentials, tls = upstream.has_credentials, None if upstream.tls is None else upstream.tls.context
    is_grpc, is_from_caller = site.wire is WireProtocol.GRPC, site.traffic is not Traffic.HEALTH
    pems = upstream.tls.pems if is_grpc and upstream.tls else None

    def is_withheld(name: bytes) -> bool:
        return name in own_names or (has_credentials and is_credential(name) and name not in passed_names)

    async def addressed(call: Call) -> Reply:
        attempt, request, replica = call.attempt, call.request, call.attempt.replica
        call.trace.output = output = attempt.output
        attempt.url = protocol.locate(replica.grpc_url if is_grpc else replica.url, request.path)
        attempt.tls, attempt.pems = tls, pems
        callers = [pair for pair in request.headers if not is_withheld(pair[0])] if own_names else request.headers
        if has_credentials and request.query:
            request = replace(request, query=without_credentials(request.query))
        if has_credentials and call.context.is_session and b"sec-websocket-protocol" not in passed_names:
            callers = without_secret_subprotocols(callers)
        sent_headers = callers + own_headers
        output.has_callers_key = not has_credentials and any(is_credential(name) for name, _ in callers)
        if replica.host is not None and b"host" not in own_names and not is_grpc:
            sent_headers.append((b"host", (URL(f"//{replica.host}").host_port_subcomponent or "").encode()))

        is_work = not call.context.is_side_call

        def release(_: Outcome | None = None) -> None:
            replica.in_flight -= is_from_caller
            replica.load -= is_work

        replica.in_flight += is_from_caller
        if is_work:
            replica.load += 1
            members.states[replica].last_used_at = now()
        try:
            reply = await inner(call.with_request(request.with_headers(sent_headers)))
        except BaseException as error:
            release()
            if isinstance(error, Failure):
                error.output = output
            raise
        reply.output = output
        if reply.status == 200:
            if reply.stream is None:
                protocol.learn(replica.traits, request, reply.body)
            start = reply.body or (reply.stream.peek() if reply.stream else b"")
            for stored_id in filter(None, (request.stored_id, protocol.stored_as(request, start))):
                members.stored_on[stored_id] = replica
        release() if reply.stream is None else reply.on_close(release)
        return reply

    return addressed
