"""What reports, dashboards and alerts hold runs and stages to. Targets change no call."""

from gateway.plan.schema.block import Block
from gateway.plan.schema.values import Milliseconds, Objective


class Percentiles(Block):
    """What `gateway report` holds a stage's calls to."""

    p50_ms: Milliseconds | None = None
    """Half should end within this."""
    p95_ms: Milliseconds | None = None
    """95% should end within this."""
    p99_ms: Milliseconds | None = None
    """99% should end within this."""
    first_token_p50_ms: Milliseconds | None = None
    """Half should have their first token within this."""
    first_token_p95_ms: Milliseconds | None = None
    """95% should have their first token within this."""
    first_token_p99_ms: Milliseconds | None = None
    """99% should have their first token within this."""

    @property
    def percentiles_ms(self) -> dict[str, float]:
        return _stated(self.p50_ms, self.p95_ms, self.p99_ms)

    @property
    def first_token_ms(self) -> dict[str, float]:
        return _stated(self.first_token_p50_ms, self.first_token_p95_ms, self.first_token_p99_ms)


class Targets(Percentiles):
    """What reports, dashboards and alerts hold a pipeline's runs to."""

    on_time: Objective = 0.99
    """The share of runs that should be answered within the budget."""


def _stated(*targets_ms: float | None) -> dict[str, float]:
    return {name: ms for name, ms in zip(("p50", "p95", "p99"), targets_ms, strict=True) if ms is not None}
