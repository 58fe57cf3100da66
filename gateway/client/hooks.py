"""Makes a client library stamp the current budget on each request, at the moment that it is sent."""

import inspect
import time
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from gateway.client.current import headers, stop_clock
from gateway.client.grpc_hooks import as_metadata, attach_to_channel, attach_to_qdrant_grpc

Client = TypeVar("Client")

_sent_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by request


def attach(client: Client) -> Client:
    """Make a client send the current budget with each request, and return the client.

    It may be one of httpx, httpx2, the OpenAI or Anthropic SDK, qdrant-client or tritonclient, or a gRPC channel.
    """
    given: Any = client
    if hasattr(given, "event_hooks"):
        _attach_to_httpx(given)
    elif hasattr(getattr(given, "_client", None), "event_hooks"):  # the SDKs retry above it
        _attach_to_httpx(given._client)
    elif hasattr(given, "register_plugin"):
        _attach_to_triton(given)
    elif hasattr(given, "query_points"):
        _attach_to_qdrant(given)
    elif hasattr(given, "unary_unary"):
        attach_to_channel(given)
    else:
        name = f"{type(client).__module__}.{type(client).__qualname__}"
        raise TypeError(f"attach() does not know {name}. Send gateway.client.headers() with each of its requests.")
    return client


def _stamp(request: Any) -> None:
    request.headers.update(headers())
    _sent_at[request] = time.monotonic()


async def _stamp_async(request: Any) -> None:
    _stamp(request)


def _note_stream(response: Any) -> None:
    def ended_at() -> float | None:
        try:
            return float(sent_at + response.elapsed.total_seconds())
        except RuntimeError:  # it is still open
            return None

    if "X-Budget-Until" in response.headers and (sent_at := _sent_at.get(response.request)) is not None:
        stop_clock(ended_at)


async def _note_stream_async(response: Any) -> None:
    _note_stream(response)


def _attach_to_httpx(client: Any) -> None:
    is_async = inspect.iscoroutinefunction(client.send)
    hooks = (_stamp_async, _note_stream_async) if is_async else (_stamp, _note_stream)
    for event, hook in zip(("request", "response"), hooks, strict=True):
        if hook not in client.event_hooks[event]:
            client.event_hooks[event].append(hook)


def _attach_to_qdrant(client: Any) -> None:
    if client.init_options.get("prefer_grpc"):
        attach_to_qdrant_grpc(client)
        return
    try:
        rest = client.http.client
    except NotImplementedError:  # local mode, as in an application's tests, sends nothing
        return

    def stamped(request: Any, send: Any) -> Any:
        _stamp(request)
        return send(request)

    rest.add_middleware(stamped)


def _attach_to_triton(client: Any) -> None:
    earlier = client.plugin()  # it takes only one, which may be the application's own for credentials
    is_grpc = any(".grpc" in each.__module__ for each in type(client).__mro__)

    def stamped(request: Any) -> None:
        if earlier is not None:
            earlier(request)
        ours = as_metadata() if is_grpc else headers()
        names = {name.lower() for name in ours}
        # A new mapping, since the old one is the caller's and may be used again.
        request.headers = {name: value for name, value in request.headers.items() if name.lower() not in names} | ours

    if earlier is not None:
        client.unregister_plugin()
    client.register_plugin(stamped)
