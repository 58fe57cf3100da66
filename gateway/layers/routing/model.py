"""Replaces a request's model with the one that the plan names."""

from gateway.core import Call, Reply, Service
from gateway.layers.site import Site


def rename_model(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol
    if (model := site.route.model) is None or site.stage.observed:
        return inner

    async def renamed(call: Call) -> Reply:
        if (edited := protocol.with_model(call.request, model)) is not None:
            call.trace.decide("model", f"the plan names {model}")
            call = call.with_request(edited)
        elif not call.context.is_side_call:
            call.trace.decide("model_kept", "the request names no model, or its body cannot be read")
        return await inner(call)

    return renamed
