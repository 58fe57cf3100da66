import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from gateway.lab.traffic import STAGES, Asked, ask, unused_share
from gateway.runs.result import Result


def session_with(outcomes, finish_reason):
    async def body():
        choice = {"message": {"content": "It has left."}, "finish_reason": finish_reason}
        return {"result": {"points": []}, "choices": [choice], "usage": {"completion_tokens": 5}}

    def post(url, **_):
        headers = {"X-Budget-Outcome": outcomes.get(url.partition("/")[0], "ok")}
        return contextlib.nullcontext(SimpleNamespace(status=200, headers=headers, json=body))

    return SimpleNamespace(post=post)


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
    asked = asyncio.run(ask(session_with(outcomes, finish_reason), {stage: stage for stage in STAGES}, "run", 0))
    assert (asked.is_whole, asked.is_finished_by_small_model) == (is_whole, by_small_model)
    assert (asked.was_cut, asked.tokens) == (finish_reason == "length", 3)


def test_only_cut_runs_count_for_the_unused_budget():
    whole = Asked(1, Result.WHOLE, 9)
    cut = [Asked(elapsed_s, Result.SHORTENED, 9, was_cut=True) for elapsed_s in (2, 3, 5)]
    assert unused_share([whole], 4) is None and unused_share([whole, *cut], 4) == 0.25
