"""The one way in which reports take a percentile."""

import math
from collections.abc import Iterable


def percentile(values: Iterable[float], share: float) -> float:
    """Return a percentile by nearest rank, so that it is a value that occurred."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]
