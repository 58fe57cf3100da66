"""The ids that the gateway makes up. Each carries its own clock, so it needs no place in any table."""

import random
import re
import secrets
import zlib
from typing import NamedTuple

_MADE_UP = re.compile(r"gw-([0-9a-f]{8})-([0-9a-f]{1,16})-([0-9a-f]{1,12})-(?:[0-9a-f]{8}|(e)[0-9a-f]{16})")


class MadeUp(NamedTuple):
    started_unix: float
    had_s: float
    is_of_entry: bool


class RunIds:
    def __init__(self, pipeline: str) -> None:
        self._mark = f"{zlib.crc32(pipeline.encode()):08x}"

    def make_up(self, started_unix: float, had_s: float, *, is_of_entry: bool = False) -> str:
        start_us, had_us = int(started_unix * 1e6), int(max(had_s, 0) * 1e6)
        ending = f"e{secrets.token_hex(8)}" if is_of_entry else f"{random.getrandbits(32):08x}"
        return f"gw-{self._mark}-{start_us:x}-{had_us:x}-{ending}"

    def read(self, run_id: str) -> MadeUp | None:
        """The clock in an id, or None unless some gateway made it up for this pipeline."""
        found = _MADE_UP.fullmatch(run_id)
        if found is None or found[1] != self._mark:
            return None
        return MadeUp(int(found[2], 16) / 1e6, int(found[3], 16) / 1e6, bool(found[4]))

    def is_of_another_pipeline(self, run_id: str) -> bool:
        return (found := _MADE_UP.fullmatch(run_id)) is not None and found[1] != self._mark
