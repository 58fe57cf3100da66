"""Keeps the garbage collector's pauses short, since each one makes every deadline late."""

import asyncio
import gc
import sys

_YOUNG_EVERY_S = 0.05
_LOOKS_EVERY = 100
_MOST_YOUNG = 20_000
_NEVER = 1 << 30
_GROWTH = 2


async def collect_in_small_steps() -> None:
    """Until it is cancelled.

    Python walks all objects whenever a quarter of them are new, which with a thousand streams open is often and takes
    tens of milliseconds. Calls leave few cycles behind, so here that waits until memory has doubled.
    """
    gc.collect()
    gc.freeze()  # what is loaded by now stays, and need not be walked at all
    gc.set_threshold(_MOST_YOUNG, 0, _NEVER)
    kept = sys.getallocatedblocks()
    while True:
        for _ in range(_LOOKS_EVERY):
            await asyncio.sleep(_YOUNG_EVERY_S)
            gc.collect(1)
        if sys.getallocatedblocks() > _GROWTH * kept:
            gc.collect()
            kept = sys.getallocatedblocks()
