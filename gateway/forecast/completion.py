"""Answers "will this answer come whole?" from a stage's answer lengths and a replica's pace at its present load."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from cachetools import LRUCache

from gateway.core import Output, Replica, now
from gateway.forecast.lengths import Lengths
from gateway.forecast.pace import Pace, Paces
from gateway.forecast.samples import Workload
from gateway.plan.compile import Guess
from gateway.protocols.generation.request import Generation

MIN_SAMPLES = 5  # chosen: with fewer answers, one long one would look like the usual
_MAX_KINDS = 16  # memory bound: callers choose the model and the settings for thinking
_MAX_COMPARED = 16  # chosen: the answers under way that stand for all of them, to bound the work for each call


@dataclass(slots=True)
class UsualLengths:
    text: Lengths = field(default_factory=Lengths)
    thought: Lengths = field(default_factory=Lengths)


class UnderWay(NamedTuple):
    """An answer that a replica is writing."""

    pace: Pace
    lengths: Lengths
    own_limit: int | None
    deadline_at: float


class CompletionForecast:
    """What one stage knows of one upstream's answers."""

    def __init__(
        self,
        guess: Guess,
        paces: Mapping[Replica, Paces],
        under_way: Mapping[Replica, MutableMapping[Output, UnderWay]],
    ) -> None:
        self._guess, self.paces, self.under_way = guess, paces, under_way
        self._usual: LRUCache[tuple[str, str], UsualLengths] = LRUCache(_MAX_KINDS)

    def usual(self, model: str, generation: Generation) -> UsualLengths:
        """The lengths of answers to such requests."""
        if (kind := (model, generation.thinking_switches)) not in self._usual:
            self._usual[kind] = UsualLengths()
        return self._usual[kind]

    def room(self, replica: Replica, model: str, generation: Generation, left_s: float, load: int) -> float | None:
        """The tokens that have time, with `load` calls on the replica; None while its pace is not known."""
        work = Workload(load, generation.prompt_bytes)
        return self.paces[replica].of(model).likely_tokens(now(), left_s, work, self._guess)

    def harm(self, replica: Replica) -> float:
        """How many of the answers under way one more call would probably make miss their deadlines."""
        answers, lost = self.under_way[replica], 0.0
        compared = list(islice(answers.items(), 0, None, len(answers) // _MAX_COMPARED + 1))
        for output, (pace, lengths, limit, deadline_at) in compared:
            before_s, after_s = (pace.load_curve.s_per_token(now(), replica.load + more) for more in (0, 1))
            if before_s and after_s and len(lengths) >= MIN_SAMPLES:
                written, left_s = (now() - (output.first_token_at or now())) / before_s, max(deadline_at - now(), 0)
                lost += chance(lengths, written + left_s / before_s, limit, written)
                lost -= chance(lengths, written + left_s / after_s, limit, written)
        return lost * len(answers) / max(len(compared), 1)


def chance(lengths: Lengths, room: float, own_limit: int | None, written: float = 0) -> float:
    """The chance that an answer ends within `room` tokens, by itself or at the caller's own limit."""
    return 1 if own_limit is not None and own_limit <= room else lengths.share_within(room, past=written)
