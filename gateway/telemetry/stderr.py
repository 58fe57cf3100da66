"""Keeps a blocked standard error from stalling the event loop."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator

from gateway.telemetry.log import LogWriter


class _Lines(io.TextIOBase):
    def __init__(self, writer: LogWriter) -> None:
        self._writer, self._unfinished = writer, ""
        self._lock = threading.RLock()  # the log's and the tracer's threads complain too

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                self._writer.info(line.encode(errors="backslashreplace"))
        return len(text)


@contextlib.contextmanager
def unblocking_stderr() -> Iterator[None]:
    """Replace sys.stderr with a non-blocking stream, since uvicorn, asyncio and `warnings` all write there."""
    with contextlib.closing(LogWriter(sys.stderr)) as writer, contextlib.redirect_stderr(_Lines(writer)):
        yield
