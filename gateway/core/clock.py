"""The event loop's clock is the only one for decisions, so tests can run under virtual time."""

import asyncio
import math
import sys
import time
from collections.abc import Callable

# Every real loop keeps this time, and looking up the running one takes a system call.
_source: Callable[[], float] = time.monotonic


def now() -> float:
    return _source()


def follow(source: Callable[[], float]) -> None:
    """Reads the time from `source` from now on, for a loop that keeps its own."""
    global _source
    _source = source


def unix_time() -> float:
    """The wall clock, only for timestamps that leave the process."""
    return time.time()


def to_ms(seconds: float) -> float:
    """Converts to milliseconds, exact to the microsecond. Rounding to digits would go through a decimal string."""
    return round(seconds * 1e6) / 1000 if math.isfinite(seconds) else seconds


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    class PreciseLoop(uvloop.Loop):
        # uvloop's own clock counts whole milliseconds, too coarse for a stage of five.
        time = staticmethod(time.monotonic)

    return PreciseLoop()
