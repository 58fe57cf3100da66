"""Replaces a request's model with the one that the plan names."""

import re
from dataclasses import replace
from urllib.parse import quote

from gateway.core import Call, Reply, Request, Service, WireProtocol
from gateway.layers.site import Site

_MODEL_PARAMETER = re.compile(r"(^|&)model=[^&]*")


def rename_model(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol
    if (model := site.route.model) is None or site.stage.observed:
        return inner

    async def renamed(call: Call) -> Reply:
        with_model = _with_model_in_query if call.context.wire is WireProtocol.WEBSOCKET else protocol.with_model
        if (edited := with_model(call.request, model)) is not None:
            call.trace.decide("model", f"the plan names {model}")
            call = call.with_request(edited)
        elif not call.context.is_side_call:
            call.trace.decide("model_kept", "the request names no model, or its body cannot be read")
        return await inner(call)

    return renamed


def _with_model_in_query(request: Request, model: str) -> Request | None:
    query, count = _MODEL_PARAMETER.subn(rf"\1model={quote(model)}", request.query)
    return replace(request, query=query) if count else None
