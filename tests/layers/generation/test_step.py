"""A step that is added to the order, as docs/architecture.md describes."""

import pytest

from gateway.layers.generation.events import Step
from gateway.layers.resilience.fallback import fallback
from gateway.stack import order
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import STREAM, Llm


class Redact(Step):
    def transform(self, events):
        return [event._replace(raw=event.raw.replace(b" w", b" x")) for event in events]


@pytest.mark.parametrize(("stage", "length"), [({}, 40), ({}, 1000), ({"partial": False, "fallback": ["skip"]}, 40)])
async def test_it_sees_every_event_even_those_that_were_held_back_below_it(monkeypatch, stage, length):
    at = [layer for layer, _ in order.ORDER].index(fallback)
    monkeypatch.setattr(order, "ORDER", (*order.ORDER[:at], (Redact.layer, order.ENFORCED), *order.ORDER[at:]))
    got = await Rig(one_stage("openai", 600, **stage), Llm(length=length)).call(GENERATE, STREAM)
    assert b" w" not in got.body and got.body.count(b" x") >= 40
