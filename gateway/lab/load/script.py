"""What one run is to do, drawn from a scenario or read from a log."""

from random import Random
from typing import NamedTuple

from gateway.analysis.calls import Logged
from gateway.analysis.runs import LoggedRun
from gateway.core import ENTRY
from gateway.lab.load.scenario import Scenario
from gateway.plan.schedule import schedule
from gateway.plan.schema.pipeline import Pipeline

_MAX_AWAITED = 8  # earlier calls that a replayed call waits for; chosen: keeps a long run's script small


class Step(NamedTuple):
    stage: str
    after: tuple[int, ...]  # the steps that it waits for
    think_ms: float
    prompt_tokens: int
    answer_tokens: int
    request_bytes: int | None = None  # from a log, in place of `prompt_tokens`
    priority: str | None = None


class Script(NamedTuple):
    steps: list[Step]
    is_linked: bool = True
    spent_ms: float = 0  # of its budget, before its first call


class Scripts:
    def __init__(self, pipeline: Pipeline, scenario: Scenario) -> None:
        self._scenario, self._order = scenario, list[tuple[str, tuple[int, ...]]]()
        self.lengthened = 0  # replayed answers that the log has only a part of
        waits_for: dict[str, list[str]] = {ENTRY: []} | schedule(pipeline).waits_for
        ends: dict[str, tuple[int, ...]] = {}  # a stage that is left out passes on what it would have waited for
        for stage, earlier in waits_for.items():
            ends[stage] = tuple({position for name in earlier for position in ends[name]})
            for _ in range(scenario.stages[stage].calls if stage in scenario.stages else 0):
                self._order.append((stage, ends[stage]))
                ends[stage] = (len(self._order) - 1,)

    def drawn(self, rng: Random) -> Script:
        mix, stages, order = self._scenario.mix, self._scenario.stages, self._order
        (kind,) = rng.choices(mix, [each.weight for each in mix])
        sizes = rng.randint(*kind.prompt_tokens), rng.randint(*kind.answer_tokens)
        steps = [Step(name, after, stages[name].think_ms or 0, *sizes, None, kind.priority) for name, after in order]
        return Script(steps)

    def replaying(self, run: LoggedRun, rng: Random) -> Script | None:
        """Return a script that repeats a logged run, pauses included, or None if the scenario lacks all its stages."""
        stages, usual = self._scenario.stages, self.drawn(rng).steps[0]
        calls = [call for call in (run.entry, *run.calls) if call is not None and call.stage in stages]
        steps = []
        for position, call in enumerate(calls):
            ended = [(other.end_ms, n) for n, other in enumerate(calls[:position]) if other.end_ms <= call.start_ms + 1]
            ended = sorted(ended)[-_MAX_AWAITED:]
            think_ms = max(call.start_ms - (ended[-1][0] if ended else run.start_ms), 0)
            answer_tokens = self._answer_tokens(call, usual.answer_tokens)
            sizes = usual.prompt_tokens, answer_tokens, int(call.request_bytes or 0) or None
            steps.append(Step(call.stage, tuple(n for _, n in ended), think_ms, *sizes, call.priority))
        return Script(steps, run.is_linked, run.spent_ms) if steps else None

    def _answer_tokens(self, call: Logged, usual: int) -> int:
        """Return the answer length to ask for. Asking only for a shortened answer's length would flatter any plan."""
        if call.outcome == "ok" or not call.tokens:
            return int(call.tokens or call.token_limit or usual)
        self.lengthened += 1
        return int(call.token_limit or max(usual, 2 * call.tokens))
