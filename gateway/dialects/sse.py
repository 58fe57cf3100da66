"""Server-sent events (WHATWG HTML 9.2), split on bytes because JSON may hold U+2028 unescaped."""

import re

from gateway.core.body import dump, parse
from gateway.core.failures import UpstreamFailed

MAX_EVENT_BYTES = 8 << 20

_BOM = b"\xef\xbb\xbf"
_ERROR_FIELD = re.compile(rb"^(error:|event: ?error$)", re.MULTILINE)


class Splitter:
    """Gives back only whole events, so that the gateway can always append one of its own."""

    def __init__(self) -> None:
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
        """The events that `chunk` completes, with LF line ends and without their blank line."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_lf_line_ends(chunk)
        if self._rest:
            completes = b"\n\n" in chunk or (self._rest.endswith(b"\n") and chunk.startswith(b"\n"))
            self._rest += chunk
            if not completes:
                self._check_size()
                return []
            chunk = bytes(self._rest)
            self._rest.clear()
        *events, rest = chunk.split(b"\n\n")
        self._rest += rest
        if self._at_start and events:
            events[0], self._at_start = events[0].removeprefix(_BOM), False
        return events

    def finish(self) -> list[bytes]:
        """At the stream's end: a last event that lacks only its blank line. Raises Failure for half of one."""
        rest = bytes(self._rest).rstrip(b"\n")
        data = data_of(rest)
        if data is not None and data != b"[DONE]" and parse(data) is None:
            raise UpstreamFailed("upstream_broke_off", "The upstream's stream ended in the middle of an event.")
        return [rest] if rest else []

    def _with_lf_line_ends(self, chunk: bytes) -> bytes:
        second_half_of_crlf = self._after_cr and chunk.startswith(b"\n")
        if chunk:
            self._after_cr = chunk.endswith(b"\r")
        return chunk[second_half_of_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _check_size(self) -> None:
        if len(self._rest) > MAX_EVENT_BYTES:
            raise UpstreamFailed("upstream_event_too_large", "The upstream sent an event larger than 8 MB.")


def data_of(event: bytes) -> bytes | None:
    """None for a comment, or any other event that a client would not dispatch."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return event[6:] or None
    fields = (line.partition(b":") for line in event.split(b"\n"))
    return b"\n".join(value.removeprefix(b" ") for name, _, value in fields if name == b"data") or None


def token_pattern(*marks: str) -> re.Pattern[bytes]:
    """For one whole event whose JSON has every mark. No text can pass for one, since its quotes would be escaped."""
    has_marks = "".join(f"(?=.*{mark})" for mark in marks).replace('":', '": ?')
    return re.compile(rf'(?:event: \S+delta\n)?data: (?!.*"error"){has_marks}.*\}}\n\n'.encode())


def is_error(event: bytes) -> bool:
    return not event.startswith(b"data") and _ERROR_FIELD.search(event) is not None


def encode(data: object, name: str | None = None) -> bytes:
    event = b"data: %b\n\n" % dump(data)
    return event if name is None else b"event: %b\n%b" % (name.encode(), event)
