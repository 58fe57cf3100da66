"""What the gateway reads of WebSocket (RFC 6455): the handshake, and where frames begin and end."""

from gateway.core.failures import Failure, Fault
from gateway.core.http import headers as h

UPGRADE = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]

_CLOSE = 0x8
_GOING_AWAY, _INTERNAL_ERROR = 1001, 1011
_MAX_REASON_BYTES = 123


def is_upgrade(headers: h.Headers) -> bool:
    return (h.first(headers, b"upgrade") or b"").lower() == b"websocket"


def close_frame(failure: Failure) -> bytes:
    """A server's closing frame, which says why the gateway ends the session."""
    code = _GOING_AWAY if failure.fault is Fault.GATEWAY else _INTERNAL_ERROR
    reason = f"{failure.code}: {failure.cause}".encode("ascii", "replace")[:_MAX_REASON_BYTES]
    return bytes([0x80 | _CLOSE, 2 + len(reason)]) + code.to_bytes(2) + reason


class Frames:
    """Follows one side's frames, without reading what is in them."""

    def __init__(self) -> None:
        self._saw_close = False
        self._head = b""  # of a frame, while it is incomplete
        self._payload_left = 0

    @property
    def is_between_frames(self) -> bool:
        return not (self._head or self._payload_left)

    @property
    def has_closed(self) -> bool:
        """Whether all of a closing frame has passed, after which this side sends nothing."""
        return self._saw_close and self.is_between_frames

    def feed(self, data: bytes) -> None:
        data, at = self._head + data, self._payload_left
        while at + 2 <= len(data):
            is_masked, size = divmod(data[at + 1], 0x80)
            mask_at = at + 2 + {126: 2, 127: 8}.get(size, 0)
            if mask_at > len(data):
                break
            self._saw_close |= data[at] & 0x0F == _CLOSE
            at = mask_at + 4 * is_masked + (size if size < 126 else int.from_bytes(data[at + 2 : mask_at]))
        self._head, self._payload_left = data[at:], max(at - len(data), 0)
