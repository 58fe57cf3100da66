"""How long answers are, in tokens. One that was stopped says only that it would have been longer."""

import math
from bisect import bisect_right
from collections import deque

_KEPT = 200  # chosen: a share is then right to a few points, and follows a change of prompt within minutes
_STALE_SHARE = 0.05  # chosen: so few new samples hardly move a share, and sorting for each call is costly
_TAIL = 2  # chosen: of the answers that outgrew every sample, a quarter are taken to be over twice as long


class Lengths:
    """The Kaplan-Meier estimate of the distribution."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, bool]] = deque(maxlen=_KEPT)
        self._tokens: list[int] = []
        self._share_longer: list[float] = []
        self._unsorted = 0
        self.sampled_at = -math.inf

    def __len__(self) -> int:
        return len(self._samples)

    def saw(self, now: float, tokens: int, *, was_stopped: bool) -> None:
        self._samples.append((tokens, was_stopped))
        self._unsorted, self.sampled_at = self._unsorted + 1, now

    def share_within(self, tokens: float, *, past: float = 0) -> float:
        """The share of answers that end within `tokens`, among those that are longer than `past`."""
        if self._unsorted > _STALE_SHARE * len(self._samples):
            self._sort()
        left = self._longer_than(past) if past else 1
        return 1 - self._longer_than(tokens) / left if left else 1

    def quantile(self, share: float) -> int | None:
        """The length within which this share of answers ends; None if too many were stopped to say."""
        self._sort()
        return next(
            (n for n, longer in zip(self._tokens, self._share_longer, strict=True) if longer <= 1 - share), None
        )

    def _longer_than(self, tokens: float) -> float:
        if not (position := bisect_right(self._tokens, tokens)):
            return 1
        beyond = (self._tokens[-1] / tokens) ** _TAIL if tokens > self._tokens[-1] else 1
        return self._share_longer[position - 1] * beyond

    def _sort(self) -> None:
        if not self._unsorted:
            return
        self._tokens, self._share_longer, self._unsorted, longer = [], [], 0, 1.0
        for position, (tokens, was_stopped) in enumerate(sorted(self._samples)):
            longer *= 1 if was_stopped else 1 - 1 / (len(self._samples) - position)
            self._tokens.append(tokens)
            self._share_longer.append(longer)
