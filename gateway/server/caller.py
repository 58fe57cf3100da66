"""Listens to the caller for the whole of a call, so that its leaving is noticed in every phase."""

import asyncio
import contextlib
from types import TracebackType
from typing import Any

from gateway.core.failures import Failure, Rejected
from gateway.core.upload import Upload
from gateway.server.asgi import Receive

_LINGER_S = 2.0


class CallerLeft(Exception):
    pass


def too_large(limit_bytes: int) -> Rejected:
    cause = f"The request's body is larger than {limit_bytes / (1 << 20):g} MB, the plan's limits.max_body_mb."
    return Rejected(413, "body_too_large", cause)


class Caller:
    """Inside `with`, feeds the upload, and turns an interruption into CallerLeft or a Failure."""

    def __init__(self, receive: Receive, upload: Upload, max_body_bytes: int) -> None:
        self._receive = receive
        self._upload = upload
        self._max_body_bytes = max_body_bytes
        self._interruption: Exception | None = None
        self._handler: asyncio.Task[Any] | None = None  # while it is inside

    def __enter__(self) -> None:
        self._handler = asyncio.current_task()
        self._listener = asyncio.create_task(self._listen())

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._listener.cancel()
        handler, self._handler = self._handler, None
        if self._interruption and handler and isinstance(error, asyncio.CancelledError) and not handler.uncancel():
            raise self._interruption from None

    def interrupt(self, cause: Failure | CallerLeft) -> None:
        if self._interruption is None and self._handler is not None:
            self._interruption = cause
            self._handler.cancel()

    async def _listen(self) -> None:
        while (message := await self._receive())["type"] == "http.request":
            chunk = message.get("body", b"")
            if self._upload.size + len(chunk) > self._max_body_bytes:
                self.interrupt(too_large(self._max_body_bytes))
                return
            self._upload.add(chunk, last=not message.get("more_body", False))
        self.interrupt(CallerLeft())

    async def discard_upload(self) -> None:
        """Closing with unread bytes resets the connection, and the caller might never read the answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while (await self._receive()).get("more_body"):
                    pass
