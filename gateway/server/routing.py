"""Routes an incoming request to its stage, and builds its Request."""

from urllib.parse import unquote

from gateway.core import ENTRY, Request, Trace, WireProtocol
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Rejected
from gateway.core.http import headers as h
from gateway.core.tenant import Tenant
from gateway.plan.problems import suggest
from gateway.protocols.paths import route_of
from gateway.server.caller import Caller
from gateway.server.forwarded import with_origin
from gateway.server.keys import Keys
from gateway.stack.stacks import Endpoint, Stacks

# The server has answered `Expect` by reading the body.
_NOT_FORWARDED = h.HOP_BY_HOP | {b"host", b"expect", b"proxy-authorization", h.ENTRY}


def route(stacks: Stacks, keys: Keys | None, caller: Caller, upload: Upload, trace: Trace) -> tuple[Endpoint, Request]:
    """Return a request's endpoint and its Request, or raise Rejected."""
    head, target, port = caller.head, caller.head.path, caller.peer.stage_port
    is_grpc = caller.wire is WireProtocol.GRPC
    if port is None:
        _, pipeline, stage, rest = [*target.split("/", 3), "", "", ""][:4]
        if "%" in target:
            pipeline, stage = unquote(pipeline), unquote(stage)
        endpoint, way_in = stacks.endpoints.get(pipeline, {}).get(stage), stage == ENTRY and "entry"
    else:
        endpoint = _by_metadata(stacks, port, head.headers) if is_grpc else stacks.by_port.get(port)
        rest, way_in = target.removeprefix("/"), "ports"
    holder, headers = (None, head.headers) if keys is None else keys.take(head.headers)
    # First, since a 404 lists the plan's names.
    if keys is not None and not (endpoint and way_in in keys.open):
        if holder is None:
            raise keys.refusal(head.headers)
        trace.context.tenant = holder.tenant or trace.context.tenant
        if endpoint is not None or port is None:
            holder.check(pipeline if endpoint is None else endpoint.spec.pipeline)
    if endpoint is None and port in stacks.by_grpc_port:
        raise _unknown_on_port(list(stacks.by_grpc_port[port]), head.headers)
    if endpoint is None and port is not None:
        raise Rejected(404, "unknown_stage", f"Port {port} no longer belongs to a stage.")
    if endpoint is None:
        raise _unknown(stacks, pipeline, stage)
    context, spec = trace.context, endpoint.spec
    context.pipeline, context.stage, context.observed = spec.pipeline, spec.planned.name, spec.observed
    trace.owner, context.budget_s = spec.planned.owner, endpoint.budget_s
    context.tenant = (holder and holder.tenant) or _tenant_of(endpoint, head.headers)
    headers = h.end_to_end(headers, _NOT_FORWARDED)
    headers = h.without(headers, (h.STAGE,)) if is_grpc else headers
    headers.append((b"via", head.version.encode() + b" latency-budget-gateway"))
    if context.stage == ENTRY:
        headers = with_origin(headers, caller, f"/{spec.name}", tuple(stacks.plan.trusted_proxies))
    path = f"/{rest}"
    prefix = f"/{spec.name}" if port is None else ""
    key = b"" if holder is None else holder.digest
    return endpoint, Request(head.method, path, route_of(path), head.query, headers, upload, prefix, key)


def _tenant_of(endpoint: Endpoint, headers: h.Headers) -> Tenant:
    value = endpoint.tenant_header and h.first(headers, endpoint.tenant_header)
    return Tenant.of_header(value) if value else endpoint.tenant


def _by_metadata(stacks: Stacks, port: int, headers: h.Headers) -> Endpoint | None:
    endpoints, named = stacks.by_grpc_port.get(port, {}), h.first(headers, h.STAGE)
    if named is not None:
        return endpoints.get(h.as_text(named).strip("/ "))
    return next(iter(endpoints.values())) if len(endpoints) == 1 else None


def _unknown_on_port(known: list[str], headers: h.Headers) -> Rejected:
    if (named := h.first(headers, h.STAGE)) is not None:
        return Rejected(404, "unknown_stage", f"On this port: {_not_among('stage', h.as_text(named), known)}")
    cause = f"Stages share this port, so send the metadata x-budget-stage, with one of: {', '.join(known)}."
    return Rejected(404, "unknown_stage", cause)


def _unknown(stacks: Stacks, pipeline: str, stage: str) -> Rejected:
    form = "Addresses look like /{pipeline}/{stage}/..."
    if pipeline not in stacks.endpoints:
        return Rejected(404, "unknown_pipeline", f"{_not_among('pipeline', pipeline, list(stacks.endpoints))} {form}")
    known = list(stacks.endpoints[pipeline])
    if any(each.name == stage for each in stacks.plan.pipelines[pipeline].stages):
        cause = f"Stage {pipeline}/{stage} is the application's own time and has no upstream."
        return Rejected(404, "unknown_stage", f"{cause} Stages that can be called: {', '.join(known)}.")
    return Rejected(404, "unknown_stage", f"{_not_among('stage', stage, known)} {form}")


def _not_among(what: str, name: str, known: list[str]) -> str:
    hint = suggest(name, known)
    hint = f" {hint}" if hint.endswith("?") else ""
    return f"There is no {what} {name[:80]!r}.{hint} Known {what}s: {', '.join(known) or 'none'}."
