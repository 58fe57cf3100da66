"""Edits that the plan asks for by name: `model` and `last_call_ms`."""

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.reply import Reply
from gateway.protocols.http.protocol import HttpProtocol


def rename_model(inner: Service, protocol: HttpProtocol, model: str) -> Service:
    async def renamed(call: Call) -> Reply:
        edited = protocol.with_model(call, model)
        if edited is not None:
            call.trace.decide("model", f"the plan names {model}")
        elif not call.trace.is_side_call:
            call.trace.decide("model_kept", "the request names no model, or its body cannot be read")
        return await inner(edited or call)

    return renamed


def last_call(inner: Service, protocol: HttpProtocol, last_call_s: float) -> Service:
    """Stops an agent from starting a tool call whose result would come too late to use."""

    async def hurried(call: Call) -> Reply:
        trace = call.trace
        left_s = trace.started_at + trace.remaining_s - now()
        request = protocol.generation(call) if left_s < last_call_s else None
        if request is not None and (document := request.without_tool_calls()) is not None:
            trace.decide("last_call", f"{left_s * 1000:.0f} ms left is below last_call_ms ({last_call_s * 1000:g})")
            call = call.with_document(document)
        return await inner(call)

    return hurried
