"""Which stages wait for which, and the longest chains through them."""

from collections.abc import Iterable, Mapping

from gateway.plan.schema.pipeline import Pipeline

Weights = Mapping[str, float]  # by stage; one that is left out counts 0


class StageGraph:
    def __init__(self, pipeline: Pipeline) -> None:
        self.names = names = [stage.name for stage in pipeline.stages]
        self.waits_for = {
            stage.name: names[max(position - 1, 0) : position] if stage.after is None else stage.after
            for position, stage in enumerate(pipeline.stages)
        }
        self._awaited_by: dict[str, list[str]] = {name: [] for name in names}
        for name in names:
            for earlier in self.waits_for[name]:
                self._awaited_by[earlier].append(name)

    def before(self, weights: Weights) -> dict[str, float]:
        """Return the heaviest chain that each stage waits for."""
        return _heaviest(self.names, self.waits_for, weights)

    def later(self, weights: Weights) -> dict[str, float]:
        """Return the heaviest chain that waits for each stage."""
        return _heaviest(reversed(self.names), self._awaited_by, weights)

    def through(self, weights: Weights) -> dict[str, float]:
        """Return the heaviest chain that each stage is part of."""
        before, later = self.before(weights), self.later(weights)
        return {name: before[name] + weights.get(name, 0) + later[name] for name in self.names}

    def longest_chain(self, weights: Weights) -> list[str]:
        later, chain = self.later(weights), []
        candidates = [name for name in self.names if not self.waits_for[name]]
        while candidates:
            chain.append(max(candidates, key=lambda name: weights.get(name, 0) + later[name]))
            candidates = self._awaited_by[chain[-1]]
        return chain

    def shared_out(self, total_ms: float, times_ms: Weights, claims: Weights) -> dict[str, float]:
        """Return the times, raised in proportion to `claims` by what they leave of the total. No chain passes it."""
        used_ms, claimed, raised_ms = self.through(times_ms), self.through(claims), dict(times_ms)
        for name, claim in claims.items():
            if claim > 0:
                raised_ms[name] += max(total_ms - used_ms[name], 0) * claim / claimed[name]
        return raised_ms


def _heaviest(order: Iterable[str], neighbours: Mapping[str, list[str]], weights: Weights) -> dict[str, float]:
    """A stage's neighbours must precede it in `order`."""
    heaviest: dict[str, float] = {}
    for name in order:
        heaviest[name] = max((weights.get(other, 0) + heaviest[other] for other in neighbours[name]), default=0.0)
    return heaviest
