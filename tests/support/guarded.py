"""A guarded stage `s`, and a classifier behind its stage `safety`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from gateway.core import now
from tests.support.rig import Rig, one_stage
from tests.support.virtual_time import pause
from tests.support.writer import Writer

REFUSAL = "That cannot be shown."
GUARD = {"stage": "safety", "path": "/classify", "request": {"input": "{text}"}, "verdict": "data.0.probs.0"}
GUARD |= {"above": 0.5}


@dataclass
class Classifier:
    """Objects to any text with `forbidden` in it. From its `fails_from`th call on, `fault` answers instead."""

    forbidden: str = "\0"
    after: float = 30
    fault: object = None
    fails_from: int = 0
    texts: list = field(default_factory=list)
    passed: list = field(default_factory=list)  # each text, with the time of its verdict
    running: int = 0
    most_at_once: int = 0

    async def __call__(self, seen):
        self.texts.append(text := seen.json["input"])
        if self.fault is not None and len(self.texts) > self.fails_from:
            return await self.fault(seen)
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        try:
            await pause(self.after() if callable(self.after) else self.after)
        finally:
            self.running -= 1
        if self.forbidden not in text:
            self.passed.append((text, now()))
        return seen.send({"data": [{"probs": [0.9 if self.forbidden in text else 0.1]}]})


def guarded_plan(budget_ms=3000, *, kind="openai", guard=None, safety=None, pipeline=None, **stage):
    plan = one_stage(kind, budget_ms - 200, pipeline=pipeline, guard=GUARD | (guard or {}), **stage)
    plan["upstreams"]["classifier"] = {"kind": "openai", "urls": ["http://classifier"]}
    plan["pipelines"]["p"]["budget_ms"] = budget_ms
    plan["pipelines"]["p"]["stages"].append(
        {"name": "safety", "upstream": "classifier", "budget_ms": 200} | (safety or {})
    )
    return plan


def both(classifier, writer):
    return lambda seen: (classifier if "//classifier" in seen.url else writer)(seen)


def guarded(classifier, writer=None, budget_ms=3000, **keys):
    return Rig(guarded_plan(budget_ms, **keys), both(classifier, writer or Writer()))


def line_of(rig):
    """The guarded stage's latest line."""
    return [line for line in rig.log.of("call") if line["stage"] == "s"][-1]


def written(rig):
    """The requests that reached the model."""
    return [seen for seen in rig.seen if "//classifier" not in seen.url]


def recipe(name):
    """A guard's keys, from the manual."""
    page = (Path(__file__).parents[2] / "docs/guard.md").read_text()
    return {"stage": "safety"} | yaml.safe_load(re.search(rf"\*\*{name}\*\*.*?```yaml\n(.*?)```", page, re.DOTALL)[1])
