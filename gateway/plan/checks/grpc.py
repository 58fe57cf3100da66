"""Mistakes and warnings about gRPC. What is not built for it is refused, and never ignored."""

import os
from collections.abc import Iterator
from importlib import import_module
from urllib.parse import urlsplit

from gateway.core.bodies.tensor_data import check_answer
from gateway.core.grpc.metadata import can_carry
from gateway.plan.problems import REMOVE, Finding, Location
from gateway.plan.schema.mechanisms import Static
from gateway.plan.schema.pipeline import Stage
from gateway.plan.schema.plan import Plan
from gateway.plan.schema.upstream import USUAL_GRPC_PORTS, Upstream
from gateway.plan.schema.values import DNS

INSTALL = "pip install '.[grpc]'"

_HTTP_STAGE = "Give its HTTP calls a stage of their own, or remove one of the two."


def has_extra() -> bool:
    """Imports the libraries. A reload does that here, in its own thread, and not on the event loop."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or each failed handshake would be a line on standard error
    try:
        import_module("grpc.aio")
        import_module("google.protobuf.message_factory")
    except ImportError:
        return False
    return True


def missing_extra(plan: Plan) -> Iterator[Finding]:
    if (at := next((at for at, stage in _stages(plan) if stage.grpc_port), None)) and not has_extra():
        yield Finding((*at, "grpc_port"), "gRPC needs the extra `grpc`.", f"Install it: {INSTALL}.")


def mistakes(plan: Plan) -> Iterator[Finding]:
    called = plan.called_over_grpc
    for name, upstream in plan.upstreams.items():
        yield from _addresses(name, upstream, ("upstreams", name))
        if name in called:
            yield from _settings(name, upstream, ("upstreams", name))
    yield from _shared_addresses(plan)
    http_ports = {stage.port: stage.name for _, stage in _stages(plan) if stage.port}
    for at, stage in _stages(plan):
        yield from _without_http(plan, stage, at)
        if stage.grpc_port in http_ports:
            cause = f"Port {stage.grpc_port} is already the HTTP port of stage {http_ports[stage.grpc_port]!r}."
            yield Finding((*at, "grpc_port"), cause, "Choose another.")
        if stage.grpc_port is not None:
            yield from _over_grpc(plan, stage, at)
    for name, pipeline in plan.pipelines.items():
        if pipeline.entry is not None and not plan.upstreams[pipeline.entry].speaks_http:
            cause = f"The application, {pipeline.entry!r}, speaks only gRPC, and an entry route is HTTP."
            yield Finding(("pipelines", name, "entry"), cause, "Use gateway.client in the application instead.")


def warnings(plan: Plan) -> Iterator[Finding]:
    called = plan.called_over_grpc
    for name, upstream in plan.upstreams.items():
        usual_port = USUAL_GRPC_PORTS.get(upstream.kind)
        if upstream.grpc_urls and name not in called:
            cause = f"`grpc_urls` has no effect on upstream {name!r}: none of its stages has a grpc_port."
            yield Finding(("upstreams", name, "grpc_urls"), cause, "Give one a `grpc_port`, or remove it.")
        is_guessed = name in called and not upstream.grpc_urls
        # Both kinds usually have HTTP on the port before.
        if is_guessed and usual_port and any(urlsplit(url).port != usual_port - 1 for url in upstream.urls):
            cause = f"Upstream {name!r} is not on its kind's usual port, so gRPC may not be on {usual_port}."
            yield Finding(("upstreams", name, "urls"), cause, "Give it `grpc_urls`.")


def _stages(plan: Plan) -> Iterator[tuple[Location, Stage]]:
    for name, pipeline in plan.pipelines.items():
        for position, stage in enumerate(pipeline.stages):
            if stage.upstream is not None:
                yield ("pipelines", name, "stages", position), stage


def _addresses(name: str, upstream: Upstream, at: Location) -> Iterator[Finding]:
    here, urls, grpc_urls = (*at, "grpc_urls"), upstream.urls, upstream.grpc_urls
    if grpc_urls and upstream.kind not in USUAL_GRPC_PORTS:
        fix = "List them under `urls`." if upstream.kind == "grpc" else "Give the service an upstream of kind grpc."
        yield Finding(here, f"Kind {upstream.kind} has no `grpc_urls`.", fix)
    elif urls and grpc_urls and len(urls) != len(grpc_urls):
        cause = f"Upstream {name!r} has {len(urls)} urls and {len(grpc_urls)} grpc_urls."
        yield Finding(here, cause, "Give one for each replica, in the same order.")
    elif any(_is_another_name(*pair) for pair in zip(urls, grpc_urls, strict=False)):
        cause = f"With dns+, the urls and grpc_urls of upstream {name!r} must have the same names."
        yield Finding(here, cause, "Write them like dns+http://triton:8000 and dns+http://triton:8001.")
    key = "urls" if upstream.kind == "grpc" else "grpc_urls"
    addresses = [urlsplit(url.removeprefix(DNS)) for url in getattr(upstream, key)]
    if any(each.path or (each.port is None and each.scheme == "http") for each in addresses):
        yield Finding((*at, key), "A gRPC address has a port, and no path.", "Write it like http://triton:8001.")
    elif urls and len(set(grpc_urls)) < len(grpc_urls):
        yield Finding(here, f"Two replicas of upstream {name!r} have the same gRPC address.", "Give each its own.")


def _is_another_name(url: str, grpc_url: str) -> bool:
    if not url.startswith(DNS):
        return grpc_url.startswith(DNS)
    return urlsplit(url).hostname != urlsplit(grpc_url).hostname


def _shared_addresses(plan: Plan) -> Iterator[Finding]:
    """Two servers on one host have the same default address, and one would silently get the other's calls."""
    servers: dict[str, set[str]] = {}
    for upstream in plan.upstreams.values():
        for url, grpc_url in upstream.with_grpc_urls(upstream.urls).items():
            servers.setdefault(grpc_url, set()).add(url)
    for name in plan.called_over_grpc:
        upstream = plan.upstreams[name]
        guessed = [] if upstream.grpc_urls or not upstream.speaks_http else upstream.urls
        if shared := [each for each in upstream.with_grpc_urls(guessed).values() if each and len(servers[each]) > 1]:
            cause = f"Several servers would have the default gRPC address {shared[0]}."
            yield Finding(("upstreams", name, "urls"), cause, f"Give upstream {name!r} `grpc_urls`.")


def _settings(name: str, upstream: Upstream, at: Location) -> Iterator[Finding]:
    for header, value in upstream.headers.items():
        if not can_carry(header.lower().encode(), value.encode()):
            yield Finding((*at, "headers", header), "gRPC's metadata cannot carry this header.", "Use plain ASCII.")
    if not upstream.speaks_http:
        cause = f"Upstream {name!r} speaks only gRPC"
        if upstream.warm_up:
            yield Finding((*at, "warm_up"), f"{cause}, and warm-ups are HTTP requests.", REMOVE)
        if upstream.health and upstream.health.path:
            yield Finding((*at, "health", "path"), f"{cause}, so it gets the standard gRPC health check.", REMOVE)


def _without_http(plan: Plan, stage: Stage, at: Location) -> Iterator[Finding]:
    own, *_ = stage.upstreams
    if plan.upstreams[own].speaks_http:
        for other in (name for name in stage.upstreams if not plan.upstreams[name].speaks_http):
            cause = f"Upstream {other!r} speaks only gRPC, and stage {stage.name!r} takes HTTP calls too."
            yield Finding((*at, "fallback"), cause, "Give it `urls`.")
    elif stage.grpc_port is None:
        fix = "Write `grpc_port` in place of `port`." if stage.port else "Give it a `grpc_port`."
        yield Finding(at, f"Stage {stage.name!r} cannot be called: upstream {own!r} speaks only gRPC.", fix)
    elif stage.port is not None:
        yield Finding((*at, "port"), f"`port` is for HTTP, and upstream {own!r} speaks only gRPC.", REMOVE)
    elif stage.finish is not None:
        yield Finding((*at, "finish"), f"`finish` is for HTTP, and upstream {own!r} speaks only gRPC.", REMOVE)


def _over_grpc(plan: Plan, stage: Stage, at: Location) -> Iterator[Finding]:
    kind = plan.upstreams[stage.upstreams[0]].kind
    if kind not in ("grpc", *USUAL_GRPC_PORTS):
        cause = f"Stage {stage.name!r} has a grpc_port, but its upstream is of kind {kind}."
        yield Finding((*at, "grpc_port"), cause, "Use kind triton, qdrant or grpc.")
        return
    if stage.batch:
        yield Finding((*at, "batch"), "Calls over gRPC are not batched.", _HTTP_STAGE)
    for name in (name for name in stage.upstreams if plan.upstreams[name].shards):
        cause = f"Upstream {name!r} has shards, whose answers are not merged over gRPC."
        yield Finding((*at, "grpc_port"), cause, "Call this stage over HTTP.")
    for position, step in enumerate(stage.fallback):
        if not isinstance(step, str) and step.static and step.static.status < 400:
            yield from _static(step.static, kind, (*at, "fallback", position))


def _static(static: Static, kind: str, at: Location) -> Iterator[Finding]:
    if kind != "triton":
        cause = f"Over gRPC, a static answer cannot be written for kind {kind}."
        yield Finding(at, cause, "Use `skip`, or give it a `status` of 400 or more to send it as an error.")
    elif static.text is not None:
        cause = "Over gRPC, Triton answers with tensors, so `static.text` cannot be sent."
        yield Finding(at, cause, "Use `json`, or give it a `status` of 400 or more to send it as an error.")
    else:
        try:
            check_answer(static.document)
        except ValueError as error:
            fix = "Write it like {outputs: [{name: LABEL, datatype: BYTES, shape: [1], data: [unknown]}]}."
            yield Finding(at, f"This static answer cannot become Triton's gRPC reply: {error}.", fix)
