"""Runs the garbage collector only when there is much to collect, since each pause makes every deadline late."""

import asyncio
import gc
import sys

from gateway.core.buffers import Buffers

MOST_STRANDED_BYTES = 128 << 20

_LOOK_EVERY_S = 0.25
_GROWTH = 2
_BLOCKS_FOR_A_TASK = 700  # about what an open stream takes, with its two connections


async def collect_when_due(buffers: Buffers) -> None:
    """Until it is cancelled.

    Left to itself, Python walks all objects whenever a quarter of them are new, which with a thousand streams open is
    often and takes over 100 ms. But only failures leave cycles behind, through their tracebacks. So this waits until
    objects have doubled beyond what the calls under way explain, or until failed calls may be keeping large bodies.
    """
    gc.collect()
    gc.freeze()  # what is loaded by now stays, and need not be walked at all
    gc.disable()
    kept = loaded = sys.getallocatedblocks()
    try:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            if buffers.stranded_bytes > MOST_STRANDED_BYTES or _unexplained_blocks() > _GROWTH * kept:
                gc.collect()
                kept, buffers.stranded_bytes = max(_unexplained_blocks(), loaded), 0
    finally:
        gc.unfreeze()
        gc.enable()


def _unexplained_blocks() -> int:
    return sys.getallocatedblocks() - _BLOCKS_FOR_A_TASK * len(asyncio.all_tasks())
