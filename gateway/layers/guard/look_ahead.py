"""Checks an answer that is being held back while the model writes it, so that only its last piece is left at the end.

This only saves time. The guard still reads all that leaves, and finds most of its pieces already passed.
"""

from gateway.core import Call, Reply, Service
from gateway.layers.generation.events import Event, EventKind, EventStream, Step
from gateway.layers.guard.checks import Checks
from gateway.layers.guard.passages import Passages
from gateway.layers.site import Site
from gateway.protocols.generation.request import Generation


class LookAhead:
    def __init__(self, generation: Generation, checks: Checks) -> None:
        self._generation, self._checks = generation, checks
        self._by_writer: dict[object, Passages] = {}

    def __call__(self, writer: object, raw_event: bytes) -> None:
        passages = self._by_writer.setdefault(writer, Passages(self._generation))
        if passages.read(raw_event) and not self._checks.is_checking_output:
            for passage in passages:
                self._checks.ask_about(passage, only_full=True)


class _ShownToGuard(Step):
    def __init__(self, call: Call, reply: Reply, source: EventStream) -> None:
        self._writer = object()  # tells apart the answers of a hedge, a retry and a fallback
        super().__init__(call, reply, source)

    def transform(self, events: list[Event]) -> list[Event]:
        if (look_ahead := self.call.context.look_ahead) is not None:
            for event in (event for event in events if event.kind is EventKind.TOKENS):
                look_ahead(self._writer, event.raw)
        return events


def show_to_guard(site: Site) -> Service:
    return site.inner() if site.stage.planned.guard is None else _ShownToGuard.layer(site)
