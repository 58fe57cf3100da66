"""The event loop's clock is the only one for decisions, so tests can run under virtual time."""

import asyncio
import sys
import time


def now() -> float:
    return asyncio.get_running_loop().time()


def unix_time() -> float:
    """For timestamps that leave the process."""
    return time.time()


def to_ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    class PreciseLoop(uvloop.Loop):
        # uvloop's own clock counts whole milliseconds, too coarse for a stage of five.
        def time(self) -> float:
            return time.monotonic()

    return PreciseLoop()
