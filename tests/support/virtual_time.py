"""An event loop whose clock jumps to the next timer, so minutes of traffic take milliseconds."""

import asyncio
import selectors
import time

from gateway.core import clock

EPOCH = 1_800_000_000  # the Unix time of its zero, with the fixture `virtual_dates`


class _JumpingSelector(selectors.SelectSelector):
    now = 5_000.0  # far from zero, so that a duration mistaken for an instant fails

    def select(self, timeout=None):
        if timeout is None or self.now > 1e6:
            raise RuntimeError("Every task is waiting, and no timer will wake one.")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.jumping = _JumpingSelector()
        super().__init__(self.jumping)

    def time(self):
        return self.jumping.now

    def run_forever(self):
        clock.follow(self.time)
        try:
            super().run_forever()
        finally:
            clock.follow(time.monotonic)


async def pause(ms):
    await asyncio.sleep(ms / 1000)


def block(ms):
    """As work that keeps the loop busy would."""
    asyncio.get_running_loop().jumping.now += ms / 1000
