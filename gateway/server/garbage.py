"""Runs the garbage collector only when there is much to collect, since each pause makes every deadline late."""

import asyncio
import gc
import sys
from collections.abc import Callable

from gateway.core.bodies.buffers import Buffers

MAX_STRANDED_BYTES = 128 << 20  # a memory bound

_LOOK_EVERY_S = 0.25  # chosen: little garbage builds up in that time
_MIN_BLOCKS = 100_000  # chosen: about 10 MB
_BLOCKS_FOR_A_TASK = 600  # about what an open stream takes, with its connection to the upstream
_BLOCKS_FOR_A_CONNECTION = 100  # a caller's, which stays open between calls


async def collect_when_due(buffers: Buffers, open_connections: Callable[[], int]) -> None:
    """Takes the place of Python's automatic collection, until it is cancelled.

    Left to itself, Python walks all objects whenever a quarter of them are new, which with a thousand streams open is
    often and takes over 100 ms. A call leaves no reference cycle of the gateway's own, but a library may. So this
    collects when the garbage is worth a walk over all that is alive, or when it may be keeping large bodies.
    """

    def blocks_in_use() -> int:
        return _BLOCKS_FOR_A_TASK * len(asyncio.all_tasks()) + _BLOCKS_FOR_A_CONNECTION * open_connections()

    gc.collect()
    gc.freeze()  # what is loaded by now stays, and need not be walked at all
    gc.disable()
    loaded, kept = sys.getallocatedblocks(), 0
    try:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            alive = kept + blocks_in_use()
            garbage = sys.getallocatedblocks() - loaded - alive
            if garbage > _MIN_BLOCKS + alive / 2 or buffers.stranded_bytes > MAX_STRANDED_BYTES:
                gc.collect()
                kept, buffers.stranded_bytes = max(sys.getallocatedblocks() - loaded - blocks_in_use(), 0), 0
    finally:
        gc.unfreeze()
        gc.enable()
