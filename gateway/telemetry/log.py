"""Writes lines from a thread, so that a slow disk or a full pipe never delays a deadline."""

import contextlib
import os
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any, TextIO, cast

import structlog

from gateway.core.bodies.body import dump

MAX_WAITING_BYTES = 32 << 20  # memory bound
_WRITE_EVERY_S = 0.05  # chosen: many lines to a write, and yet `tail -f` looks live
_LAST_WRITE_S = 5.0  # chosen: a blocked log delays shutdown only briefly
_RENDERER = structlog.processors.JSONRenderer(lambda line, **_: dump(line))


class LogWriter:
    """Writes lines in the background, and drops and counts those that it cannot. It reopens a rotated file."""

    def __init__(self, target: Path | TextIO) -> None:
        self._descriptor = _open_for_appending(target) if isinstance(target, Path) else os.dup(target.fileno())
        self._path = target if isinstance(target, Path) and target.is_file() else None
        self._wants_reopening = self._cannot_reopen = False
        self._lines: deque[bytes] = deque()
        # Each counter has one thread that writes it, so none needs a lock.
        self._accepted_bytes = self._taken_bytes = self._overflowed = self._unwritten = 0
        self._mid_line = isinstance(target, Path) and _ends_mid_line(target)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="waterfall-log", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def info(self, line: bytes) -> None:
        if self._accepted_bytes - self._taken_bytes > MAX_WAITING_BYTES:
            self._overflowed += 1
        else:
            self._accepted_bytes += len(line)
            self._lines.append(line)

    def reopen(self) -> None:
        """Check for a rotated file now, without waiting for the next line."""
        self._wants_reopening = True

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_LAST_WRITE_S)

    def _work(self) -> None:
        while not self._stopping.wait(_WRITE_EVERY_S):
            self._write_waiting()
        self._write_waiting()
        os.close(self._descriptor)

    def _follow_rotation(self, path: Path) -> None:
        self._wants_reopening = False
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(self._descriptor)):
                return
        try:
            descriptor, self._mid_line = _open_for_appending(path), _ends_mid_line(path)
        except OSError as error:
            if not self._cannot_reopen:
                print(f"{path} cannot be opened again, so the log stays in the old file: {error}.", file=sys.stderr)
            self._cannot_reopen = True
        else:
            os.close(self._descriptor)
            self._descriptor, self._cannot_reopen = descriptor, False

    def _write_waiting(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if self._path is not None and (lines or self._wants_reopening):
            self._follow_rotation(self._path)
        if not lines:
            return
        rest = memoryview(b"\n" * self._mid_line + b"\n".join(lines) + b"\n")
        try:
            while rest:
                written = os.write(self._descriptor, rest)
                self._mid_line, rest = rest[written - 1] != ord("\n"), rest[written:]
        except OSError as error:
            if not self._unwritten:
                print(f"The waterfall log cannot be written: {error.strerror}.", file=sys.stderr)
            self._unwritten += min(rest.tobytes().count(b"\n"), len(lines))
        self._taken_bytes += sum(map(len, lines))


def rendered(line: dict[str, Any]) -> bytes:
    """Render a line as JSON with structlog's renderer alone: a logger around it would copy each line three times."""
    return bytes(memoryview(cast(bytes, _RENDERER(None, "info", line))))  # orjson's own is padded to kilobytes


def _open_for_appending(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def _ends_mid_line(path: Path) -> bool:
    """Return whether a crash left the file's last line torn, which would spoil the next one too."""
    if not (path.is_file() and path.stat().st_size and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
