"""Under any splits, delays, faults and deadlines, no word reaches the caller before a check of it has passed."""

import asyncio
import re
from random import Random

import pytest

from gateway.core import now
from tests.support.fake_caller import FakeCaller
from tests.support.random_guards import random_guarded_calls

WORD = re.compile(r"q\d{4}")


@pytest.mark.parametrize("seed", range(200))
async def test_no_unchecked_text_leaves_and_nothing_is_left_behind(seed, monkeypatch):
    tasks_before, sent, write = asyncio.all_tasks(), [], FakeCaller.write
    monkeypatch.setattr(FakeCaller, "write", lambda self, chunk: (sent.append((chunk, now())), write(self, chunk)))
    rig, classifier = await random_guarded_calls(Random(seed))
    for chunk, sent_at in sent:
        passed = {word for text, at in classifier.passed if at <= sent_at for word in WORD.findall(text)}
        assert set(WORD.findall(chunk.decode())) <= passed and classifier.forbidden.encode() not in chunk
    assert not any(WORD.search(line.decode()) or b"internal_error" in line for line in rig.log.raw)
    assert rig.in_flight == 0 and asyncio.all_tasks() == tasks_before
