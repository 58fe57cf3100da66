"""Makes a gRPC client send the current budget as metadata with each call."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from gateway.client.current import headers

_KINDS_OF_CALL = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


def as_metadata() -> dict[str, str]:
    return {name.lower(): value for name, value in headers().items()}


def attach_to_channel(channel: Any) -> None:
    """Works for the stubs that are made from it afterwards. An interceptor cannot be added to an open channel."""

    def stamping(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: _StampedMethod(make(*args, **kwargs))

    for kind in _KINDS_OF_CALL:
        setattr(channel, kind, stamping(getattr(channel, kind)))


class _StampedMethod:
    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _stamped_call(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._method, name)
        return functools.partial(_stamped_call, found) if name in ("with_call", "future") else found


def _stamped_call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    ours, by_position = as_metadata(), len(args) > 2  # after the request and the timeout
    theirs = (args[2] if by_position else kwargs.get("metadata")) or ()
    metadata = (*(pair for pair in theirs if pair[0] not in ours), *ours.items())
    return (
        method(*args[:2], metadata, *args[3:], **kwargs)
        if by_position
        else method(*args, **kwargs | {"metadata": metadata})
    )


def attach_to_qdrant_grpc(client: Any) -> None:
    """Its channels are made lazily and are private, so each method runs inside its own `headers` block."""
    within = import_module("qdrant_client.context_headers").headers

    def stamping(method: Callable[..., Any]) -> Callable[..., Any]:
        def stamped(*args: Any, **kwargs: Any) -> Any:
            with within(as_metadata()):
                return method(*args, **kwargs)

        async def stamped_async(*args: Any, **kwargs: Any) -> Any:
            with within(as_metadata()):
                return await method(*args, **kwargs)

        return functools.wraps(method)(stamped_async if inspect.iscoroutinefunction(method) else stamped)

    for name, _ in inspect.getmembers(type(client), inspect.isfunction):
        if not name.startswith("_"):
            setattr(client, name, stamping(getattr(client, name)))
