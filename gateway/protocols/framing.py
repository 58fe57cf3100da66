"""How token streams are framed: as server-sent events (WHATWG HTML 9.2), or as JSON Lines.

Both are split on bytes, because JSON may hold U+2028 unescaped.
"""

import re

from gateway.core.bodies.body import dump, parse
from gateway.core.failures import UpstreamFailed
from gateway.core.reply import EVENT_STREAM
from gateway.protocols import errors

MAX_EVENT_BYTES = 8 << 20  # memory bound
DONE = b"[DONE]"

_BOM = b"\xef\xbb\xbf"
_SSE_START = re.compile(rb"(data|event|id|retry|error)?:")
_ERROR_FIELD = re.compile(rb"^(?:error: ?(.*)|event: ?error)$", re.MULTILINE)
_UNFINISHED_LINE = re.compile(rb'\{.*"done": ?false.*\}')


class Framing:
    """The framing of server-sent events, and the base class of JSON Lines."""

    media_type = EVENT_STREAM
    separator = b"\n\n"

    def begins(self, start: bytes) -> bool | None:
        """Whether a body that starts so is such a stream, whatever its content type; None if it is too soon to say."""
        start = start.removeprefix(_BOM).lstrip()
        return None if len(start) < len(b"event:") else _SSE_START.match(start) is not None

    def data_of(self, event: bytes) -> bytes | None:
        """Return an event's data, or None for a comment or any other event that a client would not dispatch."""
        if event.startswith(b"data: ") and b"\n" not in event:
            return event[6:] or None
        fields = (line.partition(b":") for line in event.split(b"\n"))
        return b"\n".join(value.removeprefix(b" ") for name, _, value in fields if name == b"data") or None

    def error_of(self, event: bytes) -> bytes | None:
        """Return what an event says if only its framing marks it as an error, as llama-server's do."""
        if event.startswith(b"{") and errors.is_error(parse(event) or {}):  # a plain body, under the wrong content type
            return event
        found = None if event.startswith(b"data") else _ERROR_FIELD.search(event)
        return found and (found[1] or self.data_of(event) or b"")

    def encode(self, data: object, name: str | None = None) -> bytes:
        event = b"data: %b\n\n" % dump(data)
        return event if name is None else b"event: %b\n%b" % (name.encode(), event)


class _JsonLines(Framing):
    media_type = b"application/x-ndjson"
    separator = b"\n"

    def begins(self, start: bytes) -> bool | None:
        line, line_end, _ = start.lstrip().partition(b"\n")
        return _UNFINISHED_LINE.match(line) is not None if line_end else None

    def data_of(self, event: bytes) -> bytes | None:
        return event.strip() or None

    def error_of(self, event: bytes) -> bytes | None:
        return None

    def encode(self, data: object, name: str | None = None) -> bytes:
        return dump(data) + b"\n"


SSE, JSON_LINES = Framing(), _JsonLines()


class Splitter:
    """Splits a stream into whole events, so that the gateway can always append one of its own."""

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._rest = bytearray()
        self._after_cr = False
        self._at_start = True

    @property
    def held_bytes(self) -> int:
        return len(self._rest)

    @property
    def is_between_events(self) -> bool:
        return not (self._rest or self._after_cr)

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the events that `chunk` completes, with LF line ends and without their separator."""
        separator = self._framing.separator
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_lf_line_ends(chunk)
        if self._rest:
            completes = separator in chunk or (self._rest.endswith(b"\n") and chunk.startswith(b"\n"))
            self._rest += chunk
            if not completes:
                if len(self._rest) > MAX_EVENT_BYTES:
                    raise UpstreamFailed("upstream_event_too_large", "The upstream sent an event larger than 8 MB.")
                return []
            chunk = bytes(self._rest)
            self._rest.clear()
        *events, rest = chunk.split(separator)
        self._rest += rest
        if self._at_start and events:
            events[0], self._at_start = events[0].removeprefix(_BOM), False
        return events

    def finish(self) -> list[bytes] | None:
        """Return any last event that lacks only its separator, or None if the stream ended in half of one."""
        rest = bytes(self._rest).rstrip(b"\n")
        data = self._framing.data_of(rest)
        if data is not None and data != DONE and parse(data) is None:
            return None
        return [rest] if rest else []

    def _with_lf_line_ends(self, chunk: bytes) -> bytes:
        second_half_of_crlf = self._after_cr and chunk.startswith(b"\n")
        if chunk:
            self._after_cr = chunk.endswith(b"\r")
        return chunk[second_half_of_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def token_pattern(*marks: str, framing: Framing = SSE) -> re.Pattern[bytes]:
    """Match one whole event whose JSON has every mark. No text can pass for a mark, since its quotes are escaped."""
    has_marks = "".join(f"(?=.*{mark})" for mark in marks).replace('":', '": ?')
    start = r"(?:event: \S+delta\n)?data: " if framing is SSE else ""
    return re.compile(rf'{start}(?!.*"error"){has_marks}.*\}}'.encode() + framing.separator)
