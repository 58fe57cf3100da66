"""Listens to the caller for the whole of a call, so that its leaving is noticed in every phase."""

import asyncio
import contextlib
from types import TracebackType
from typing import Any

from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure
from gateway.server.http1.asgi import ON_LEAVE, Message, Receive

_LINGER_S = 2.0  # chosen: for a refused caller to read its answer


class CallerLeft(Exception):
    pass


class Caller:
    """Inside `async with`, feeds the upload, and turns an interruption into CallerLeft or a Failure."""

    __slots__ = ("_handler", "_interruption", "_listener", "_receive", "_scope", "_upload")

    def __init__(self, scope: Message, receive: Receive, upload: Upload) -> None:
        self._scope, self._receive = scope, receive
        self._upload = upload
        self._interruption: Exception | None = None
        self._handler: asyncio.Task[Any] | None = None  # while it is inside
        self._listener: asyncio.Task[None] | None = None

    async def __aenter__(self) -> None:
        if (on_leave := self._scope.get(ON_LEAVE)) is None:
            self._listener = asyncio.create_task(self._listen())
        else:
            self._take(await self._receive())
            on_leave(self._leave)
        self._handler = asyncio.current_task()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if self._listener is None:
            self._scope[ON_LEAVE](None)
        else:
            self._listener.cancel()
        handler, interruption = self._handler, self._interruption
        self._handler = self._listener = self._interruption = None
        if interruption and handler and isinstance(error, asyncio.CancelledError) and not handler.uncancel():
            try:
                raise interruption from None
            finally:
                del interruption  # its traceback holds this frame

    def interrupt(self, cause: Failure | CallerLeft) -> None:
        if self._interruption is None and self._handler is not None:
            self._interruption = cause
            self._handler.cancel()

    def _leave(self) -> None:
        self.interrupt(CallerLeft())

    async def _listen(self) -> None:
        try:
            while True:
                self._take(await self._receive())
        except (CallerLeft, Failure) as cause:
            self.interrupt(cause.with_traceback(None))

    def _take(self, message: Message) -> None:
        if message["type"] != "http.request":
            raise CallerLeft
        self._upload.add(message.get("body", b""), last=not message.get("more_body", False))

    async def discard_upload(self) -> None:
        """Reads the rest of the upload. Closing with unread bytes would reset the connection, and lose the answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while (await self._receive()).get("more_body"):
                    pass
