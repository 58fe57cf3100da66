"""Plain tokens pass without waking their call's task, and nothing else about the call changes."""

import pytest

from tests.support.fake_transport import Seen
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, chunk, streams

TOKENS = 300
EVENTS = [part for _ in range(TOKENS) for part in (chunk({"content": " word"}), 10)]
SETTINGS = [{}, {"finish": {}}, {"mode": "observe"}, {"idle_ms": 50}, {"until": "first_token"}]


async def call(kind, settings, body, budget_ms):
    rig = Rig(one_stage(kind, budget_ms, **settings), streams(*EVENTS, chunk({}, "stop"), "[DONE]"))
    got = await rig.call(GENERATE, body, run="r")
    return got, rig.last_line


@pytest.mark.parametrize(
    ("kind", "settings", "body"),
    [*(("openai", each, STREAM) for each in SETTINGS), ("openai", {}, CHAT), ("http", {"idle_ms": 50}, STREAM)],
)
async def test_most_tokens_wake_no_task(kind, settings, body, monkeypatch):
    reads, read = [], Seen.read
    monkeypatch.setattr(Seen, "read", lambda self: reads.append(self) or read(self))
    got, _ = await call(kind, settings, body, 60_000)
    assert got.words == TOKENS and len(reads) < TOKENS / 10


@pytest.mark.parametrize("budget_ms", [2005, 60_000])
@pytest.mark.parametrize("settings", SETTINGS)
async def test_the_answer_its_timing_and_its_log_line_are_the_same_either_way(settings, budget_ms, monkeypatch):
    quick, quick_line = await call("openai", settings, STREAM, budget_ms)
    monkeypatch.setattr(Seen, "bypass", lambda *_: None)
    slow, slow_line = await call("openai", settings, STREAM, budget_ms)
    assert quick.body == slow.body and quick.arrivals == pytest.approx(slow.arrivals)
    assert quick_line | {"ts": None} == slow_line | {"ts": None}
