"""Lets plain tokens pass unread, and reads them in a batch before anything depends on them.

Between tokens the processor's caches go cold, so reading one by itself costs several times what it does in a batch.
"""

from gateway.core.call import Replica
from gateway.core.clock import now
from gateway.forecast.pace_meter import PaceMeter
from gateway.protocols.generation.answer import Answer

_MOST_TOKENS = 32
_MOST_BYTES_EACH = 1024


class Backlog:
    def __init__(self, answer: Answer, meter: PaceMeter, replica: Replica) -> None:
        self._answer, self._meter, self._replica = answer, meter, replica
        self._tokens: list[tuple[bytes, float, int]] = []
        self._room = 0

    def open(self) -> None:
        """Only between two events. It stays open until the next `read`."""
        if self._answer.plain_token is not None and not self._answer.finished:
            self._is_plain = self._answer.plain_token.fullmatch
            self._room = int(min(self._meter.arrivals_that_can_wait, _MOST_TOKENS))

    def takes(self, chunk: bytes) -> bool:
        if not (self._room and len(chunk) <= _MOST_BYTES_EACH and self._is_plain(chunk)):
            return False
        self._room -= 1
        self._tokens.append((chunk, now(), self._replica.load))
        return True

    def read(self) -> None:
        tokens, self._tokens, self._room = self._tokens, [], 0
        for chunk, arrived_at, load in tokens:
            self._answer.read(chunk.removesuffix(self._answer.framing.separator))
            self._meter.saw(arrived_at, self._answer.pieces, load)
