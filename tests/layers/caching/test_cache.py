import asyncio

import pytest
from pytest import approx

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import by_host, with_spare
from tests.support.upstreams import CHAT, STREAM, TOOLS, Llm, answers, breaks, hangs, streams
from tests.support.virtual_time import pause

QUERY = "/p/s/collections/c/points/query"
FRESH = {"cache": {"ttl_s": 10, "stale_s": 20}, "fallback": ["cache"]}


def caching(handler, kind="qdrant", **stage):
    return Rig(one_stage(kind, 500, **(stage or FRESH)), handler)


async def later(ms, call):
    await pause(ms)
    return await call


async def test_an_answer_is_fresh_then_only_a_fallback_then_gone():
    rig = caching(answers({"n": 1}))
    await rig.call(QUERY, {})
    rig.upstream.handler = hangs
    fresh, stale, gone = [await later(wait, rig.call(QUERY, {}, run=f"r{wait}")) for wait in (9000, 2000, 19_000)]
    assert (fresh.outcome, fresh.took, fresh.json, fresh.header("age")) == ("cached", 0, {"n": 1}, "9")
    assert (stale.outcome, stale.header("x-budget-decisions"), gone.status, len(rig.seen)) == (
        "cached",
        "cache",
        504,
        3,
    )
    assert [run["result"] for run in rig.log.of("run")] == ["whole", "shortened"]


async def test_naming_the_fallback_switches_it_on_without_serving_anything_fresh():
    rig = caching(answers(), fallback=["cache"])
    assert [(await rig.call(QUERY, {})).outcome for _ in range(2)] == ["ok", "ok"]
    assert (await rig.call(QUERY, {}, left=0)).outcome == "cached"


@pytest.mark.parametrize(
    ("path", "body", "headers", "is_hit"),
    [
        (QUERY, {"q": 1}, {"x-request-id": "2", "traceparent": "t", "x-budget-id": "r", "x-stainless-os": "o"}, True),
        (QUERY, {"q": 1}, {"baggage": "budget.id=r, sentry-trace_id=1"}, True),
        (QUERY, {"q": 1}, {"baggage": "budget.id=r,tenant=them"}, False),
        (QUERY, {"q": 1}, {"api-key": "theirs"}, False),
        (QUERY, {"q": 1}, {"cookie": "who=them"}, False),
        (QUERY, {"q": 1}, {"x-tenant": "them"}, False),
        (QUERY, {"q": 1}, {"accept-encoding": "gzip"}, False),
        (QUERY, {"q": 1}, {"cache-control": "no-cache"}, False),
        (QUERY, {"q": 1, "vendor": 1}, {}, False),
        (QUERY + "?consistency=all", {"q": 1}, {}, False),
    ],
)
async def test_only_the_same_caller_with_the_same_request_gets_a_stored_answer(path, body, headers, is_hit):
    rig = caching(answers())
    await rig.call(QUERY, {"q": 1}, headers={"api-key": "mine"})
    assert ((await rig.call(path, body, headers={"api-key": "mine"} | headers)).outcome == "cached") is is_hit


def with_header(**header):
    async def handler(seen):
        seen.send({}, **header)

    return handler


@pytest.mark.parametrize(
    ("handler", "body"),
    [
        (answers(status=404), {}),
        (answers(status=500), {}),
        (with_header(set_cookie="a=1"), {}),
        (with_header(cache_control="no-store"), {}),
        (answers(), {"query": {"sample": "random"}}),
    ],
)
async def test_errors_and_what_is_not_meant_to_be_reused_are_not_stored(handler, body):
    rig = caching(handler)
    await rig.call(QUERY, body)
    assert rig.metric("cache_bytes") == 0


@pytest.mark.parametrize("body", [CHAT, STREAM])
@pytest.mark.parametrize(("large", "extra"), [(Llm(), {}), (breaks, {}), (Llm(length=3), {"tools": TOOLS})])
async def test_a_shortened_hurried_or_fallback_answer_is_not_stored(body, large, extra):
    stage = {"cache": {"ttl_s": 10}, "fallback": [{"upstream": "spare"}], "last_call_ms": 499}
    rig = Rig(with_spare(one_stage("openai", 500, **stage)), by_host(u=large, spare=Llm(length=3)))
    assert (await rig.call(GENERATE, body | extra, left=400)).words and rig.metric("cache_bytes") == 0


@pytest.mark.parametrize("first", [CHAT, STREAM])
async def test_a_stored_completion_is_served_streamed_or_not_whatever_cap_it_was_sent_with(first):
    rig = caching(Llm(length=5), "openai", cache={"ttl_s": 10}, tokens={"ms_per_token": 10})
    own = await rig.call(GENERATE, first)
    whole, streamed = await rig.call(GENERATE, CHAT, left=50), await rig.call(GENERATE, STREAM)
    assert [(got.outcome, got.text, got.finishes) for got in (whole, streamed)] == [("cached", own.text, ["stop"])] * 2
    assert streamed.events[-1] == "[DONE]" and len(rig.seen) == 1


async def test_it_is_bounded_in_bytes_and_keeps_what_is_used():
    rig = Rig(one_stage("qdrant", 500, limits={"cache_mb": 0.1}, **FRESH), answers({"text": "x" * 5000}))
    for number in range(100):
        await rig.call(QUERY, {"q": number})
        await rig.call(QUERY, {"q": "popular"})
    assert len(rig.seen) == 101 and 0.09 < rig.metric("cache_bytes") / (1 << 20) <= 0.1


async def test_identical_calls_share_one_upstream_call_even_if_the_first_caller_leaves():
    rig = caching(answers(after=100), cache={})
    calls = [rig.call(QUERY, {}, leave_after=20), *(later(10, rig.call(QUERY, {})) for _ in range(20))]
    _, *results = await asyncio.gather(*calls)
    assert {(got.outcome, got.body, round(got.took)) for got in results} == {("ok", b'{"ok": true}', 90)}
    assert len(rig.seen) == 1


async def test_the_last_caller_to_leave_cancels_it():
    rig = caching(hangs, cache={})
    await asyncio.gather(rig.call(QUERY, {}, leave_after=20), rig.call(QUERY, {}, leave_after=70))
    await pause(1)
    assert rig.seen[0].aborted_at - rig.seen[0].at == approx(0.07) and rig.in_flight == 0


async def test_each_waiter_keeps_its_own_deadline():
    rig = caching(answers(after=100), cache={})
    patient, hurried = await asyncio.gather(rig.call(QUERY, {}), later(1, rig.call(QUERY, {}, left=50)))
    assert (patient.status, hurried.status) == (200, 504) and hurried.took <= 50
    hurried, patient = await asyncio.gather(rig.call(QUERY, {}, left=90), later(1, rig.call(QUERY, {}, left=150)))
    assert (patient.status, hurried.status) == (200, 504)


@pytest.mark.parametrize(
    ("extra", "requests"), [({"temperature": 0}, 1), ({}, 2), ({"temperature": 0, "stream": True}, 2)]
)
async def test_generation_is_shared_only_when_it_would_come_out_the_same(extra, requests):
    rig = caching(Llm(), "openai", cache={})
    results = await asyncio.gather(rig.call(GENERATE, CHAT | extra), later(5, rig.call(GENERATE, CHAT | extra)))
    assert len(rig.seen) == requests and [line["outcome"] for line in rig.log.of("call")] == ["partial"] * 2
    assert all(got.words >= 46 for got in results)


@pytest.mark.parametrize(("after", "statuses"), [(300, [500] * 5), (100, [500] + [200] * 4)])
async def test_waiters_try_again_after_an_error_only_if_there_is_time(after, statuses):
    rig = caching(lambda seen: (answers(after=after, status=500 if len(rig.seen) == 1 else 200))(seen), cache={})
    assert [got.status for got in await asyncio.gather(*(rig.call(QUERY, {}) for _ in range(5)))] == statuses


async def test_a_stream_is_never_shared():
    rig = caching(streams(b"data: 1\n\n", b"data: 2\n\n", gap=0), cache={})
    results = await asyncio.gather(*(rig.call(QUERY, {}) for _ in range(3)))
    assert [got.events for got in results] == [[1, 2]] * 3


@pytest.mark.parametrize("lines", [["private"], ["max-age=9", "No-Store"], ['max-age=9, private="x-user"']])
async def test_a_private_answer_is_neither_stored_nor_shared(lines):
    async def handler(seen):
        await pause(10)
        seen.head.set_result((200, [(b"cache-control", line.encode()) for line in lines]))
        seen.write(b"{}")

    rig = caching(handler)
    await asyncio.gather(rig.call(QUERY, {}), rig.call(QUERY, {}))
    assert (await rig.call(QUERY, {})).outcome == "ok" and len(rig.seen) == 3


async def test_callers_with_different_gateway_keys_share_no_answer():
    rig = Rig(one_stage("qdrant", 500, **FRESH) | {"auth": {"keys": ["a", "b"]}}, answers())
    outcomes = [(await rig.call(QUERY, {}, headers={"x-gateway-key": key})).outcome for key in "aba"]
    assert outcomes == ["ok", "ok", "cached"]


@pytest.mark.parametrize(("seed", "requests"), [(0, 1), (7, 1), (-1, 3), ("-1", 3), (2**32 - 1, 3), (None, 3)])
async def test_samples_are_shared_only_with_a_real_seed(seed, requests):
    rig = caching(Llm(length=3), "openai", fallback=["cache"])
    await asyncio.gather(*(rig.call(GENERATE, CHAT | {"seed": seed, "temperature": 1}) for _ in range(3)))
    assert len(rig.seen) == requests


async def test_a_call_does_not_wait_behind_a_twin_that_is_queued_at_a_lower_priority():
    rig = caching(answers(after=100), upstream={"max_concurrency": 1}, cache={})
    low = [rig.call(QUERY, {"n": n}, headers={"x-budget-priority": "low"}) for n in range(4)]
    *_, got = await asyncio.gather(*low, later(2, rig.call(QUERY, {"n": 2})))
    assert (got.status, got.took) == (200, approx(198))
