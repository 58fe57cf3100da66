"""Writes /metrics a little at a time. All at once, a plan of fifty stages would hold every deadline for 50 ms."""

import asyncio
import copy
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import choose_encoder

_SAMPLES_AT_A_TIME = 100  # chosen: keeps each turn of the event loop short
_END = b"# EOF\n"


class _Slice(NamedTuple):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def scrape(registry: CollectorRegistry, accept: str) -> tuple[bytes, str]:
    """Return the metrics page and its media type."""
    encode, media_type = choose_encoder(accept)
    parts, ending = [], b""
    for family in registry.collect():
        for start in range(0, len(family.samples) or 1, _SAMPLES_AT_A_TIME):
            some = copy.copy(family)
            some.samples = family.samples[start : start + _SAMPLES_AT_A_TIME]
            text = encode(_Slice(some))
            ending = _END if text.endswith(_END) else b""
            text = text.removesuffix(_END)
            while start and text.startswith(b"#"):  # the family has its heading already
                text = text.partition(b"\n")[2]
            parts.append(text)
            await asyncio.sleep(0)
    return b"".join(parts) + ending, media_type
