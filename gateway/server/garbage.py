"""Runs the garbage collector only when there is much to collect, since each pause makes every deadline late."""

import asyncio
import gc
import sys

from gateway.core.buffers import Buffers
from gateway.core.failures import forget_tracebacks

MOST_STRANDED_BYTES = 128 << 20

_LOOK_EVERY_S = 0.25
_FEWEST_BLOCKS = 100_000  # about 10 MB
_BLOCKS_FOR_A_TASK = 700  # about what an open stream takes, with its two connections


async def collect_when_due(buffers: Buffers) -> None:
    """Until it is cancelled.

    Left to itself, Python walks all objects whenever a quarter of them are new, which with a thousand streams open is
    often and takes over 100 ms. But only failures leave cycles behind, nearly all through tracebacks, which this
    cuts. It collects the rest when that is worth a walk over all that is alive, or may be keeping large bodies.
    """
    gc.collect()
    gc.freeze()  # what is loaded by now stays, and need not be walked at all
    gc.disable()
    loaded, kept = sys.getallocatedblocks(), 0
    try:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            forget_tracebacks()
            alive = kept + _blocks_of_calls()
            garbage = sys.getallocatedblocks() - loaded - alive
            if garbage > _FEWEST_BLOCKS + alive / 2 or buffers.stranded_bytes > MOST_STRANDED_BYTES:
                gc.collect()
                kept, buffers.stranded_bytes = max(sys.getallocatedblocks() - loaded - _blocks_of_calls(), 0), 0
    finally:
        gc.unfreeze()
        gc.enable()


def _blocks_of_calls() -> int:
    return _BLOCKS_FOR_A_TASK * len(asyncio.all_tasks())
