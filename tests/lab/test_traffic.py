import asyncio
from types import SimpleNamespace

import pytest

from gateway.core import json_reply
from gateway.lab.traffic import STAGES, Asked, ask, unused_share
from gateway.runs.result import Result


def client_with(outcomes, finish_reason):
    async def fetch(url, *_):
        choice = {"message": {"content": "It has left."}, "finish_reason": finish_reason}
        reply = json_reply({"result": {"points": []}, "choices": [choice], "usage": {"completion_tokens": 5}})
        reply.headers.append((b"x-budget-outcome", outcomes.get(url.partition("/")[0], "ok").encode()))
        return reply

    return SimpleNamespace(fetch=fetch)


@pytest.mark.parametrize(
    ("outcomes", "finish_reason", "is_whole", "by_small_model"),
    [
        ({}, "stop", True, False),
        ({"generation": "partial"}, "length", False, False),
        ({"generation": "fallback"}, "stop", True, True),
        ({"generation": "fallback"}, "length", False, False),
        ({"generation": "fallback", "retrieval": "skipped"}, "stop", False, False),
    ],
)
def test_the_small_models_answer_is_whole_only_if_nothing_was_lost(outcomes, finish_reason, is_whole, by_small_model):
    asked = asyncio.run(ask(client_with(outcomes, finish_reason), {stage: stage for stage in STAGES}, "run", 0))
    assert (asked.is_whole, asked.is_finished_by_small_model) == (is_whole, by_small_model)
    assert (asked.was_cut, asked.tokens) == (finish_reason == "length", 3)


def test_only_cut_runs_count_for_the_unused_budget():
    whole = Asked(1, Result.WHOLE, 9)
    cut = [Asked(elapsed_s, Result.SHORTENED, 9, was_cut=True) for elapsed_s in (2, 3, 5)]
    assert unused_share([whole], 4) is None and unused_share([whole, *cut], 4) == 0.25
