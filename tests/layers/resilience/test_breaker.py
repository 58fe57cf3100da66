import asyncio
from random import Random

import pytest

from gateway.core import now
from gateway.layers.resilience.breaker_state import is_too_many
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import by_host, poisson, taking, with_spare
from tests.support.upstreams import CHAT, STREAM, Llm, answers, chunk, hangs, streams, unreachable
from tests.support.virtual_time import pause

SORRY = [{"static": {"text": "Sorry."}}]


def sometimes_slow(share, seed=1):
    rng = Random(seed)
    return taking(lambda: 400 if rng.random() < share else 10)


def skipping(handler, **stage):
    return Rig(one_stage("http", 150, **{"fallback": ["skip"], **stage}), handler)


async def traffic(rig, rate, seconds, **more):
    return await poisson(rate, seconds, lambda _: rig.call("/p/s/x", **more))


@pytest.mark.parametrize(("calls", "fewest"), [(20, 4), (100, 6), (200, 9), (1000, 22)])
def test_it_takes_more_slow_calls_than_chance_explains(calls, fewest):
    assert next(slow for slow in range(calls) if is_too_many(slow, calls)) == fewest


@pytest.mark.parametrize("rate", [1, 5])
async def test_a_healthy_upstream_does_not_trip_in_an_hour(rate):
    rig = skipping(sometimes_slow(0.005))
    await traffic(rig, rate, 3600)
    assert rig.metric("breaker_trips_total") == 0 and rig.metric("calls_total", outcome="skipped") > 0


@pytest.mark.parametrize(("rate", "window_s"), [(1, 20), (50, 5), (1000, 5)])
async def test_sustained_slowness_trips_it_within_three_windows(rate, window_s):
    rig = skipping(sometimes_slow(0.3))
    await traffic(rig, rate, 3 * window_s - 0.2)
    assert rig.metric("breaker_trips_total") >= 1


@pytest.mark.parametrize(("slow_ms", "trips"), [(50, True), (120, False)])
async def test_slow_ms_says_what_is_slow(slow_ms, trips):
    rig = skipping(answers(after=100), breaker={"slow_ms": slow_ms})
    await traffic(rig, 50, 15)
    assert (rig.metric("breaker_trips_total") > 0) is trips


async def test_one_bad_moment_trips_nothing():
    rig = skipping(sometimes_slow(0.1))
    await traffic(rig, 50, 3)
    rig.upstream.handler = answers(after=10)
    await traffic(rig, 50, 20)
    assert rig.metric("breaker_trips_total") == 0


async def test_it_diverts_at_once_then_probes_and_closes():
    spare = answers({"from": "spare"}, after=10)
    plan = with_spare(one_stage("http", 150, idempotent=True, fallback=[{"upstream": "spare"}]))
    rig = Rig(plan, by_host(u=sometimes_slow(0.3), spare=spare))
    await traffic(rig, 50, 11)
    got = await rig.call("/p/s/x")
    assert (got.outcome, round(got.took), got.header("x-budget-decisions")) == (
        "fallback",
        10,
        "breaker_open, fallback",
    )
    assert rig.metric("breaker_open", upstream="u") == 1
    rig.upstream.handler = by_host(u=answers(after=10), spare=spare)
    assert {got.outcome for got in (await traffic(rig, 50, 8))[-20:]} == {"ok"}
    assert (rig.metric("breaker_open"), rig.metric("decisions_total", action="breaker_probe")) == (0, 3)


async def test_errors_open_it_at_once_and_with_no_fallback_calls_are_shed():
    rig = Rig(one_stage("http", 150), answers(status=500))
    results = [await rig.call("/p/s/x") for _ in range(11)]
    shed = results.pop()
    assert {got.status for got in results} == {500} and len(rig.seen) == 10
    assert (shed.status, shed.outcome, shed.header("x-should-retry")) == (503, "shed", "false")
    assert 5 <= int(shed.header("retry-after")) <= 6


async def test_the_rest_doubles_up_to_a_minute():
    rig, began = Rig(one_stage("http", 150), answers(status=500)), now()
    await traffic(rig, 10, 300)
    probes = [seen.at - began for seen in rig.seen[9:]]
    rests = [later - earlier for earlier, later in zip(probes, probes[1:], strict=False)]  # noqa: RUF007
    assert all(
        planned <= rest <= 1.2 * planned + 1 for planned, rest in zip([5, 10, 20, 40, 60, 60], rests, strict=False)
    )


@pytest.mark.parametrize("handler", [sometimes_slow(0.15), hangs])
@pytest.mark.parametrize("fallback", [[], ["cache"]])
async def test_with_nowhere_to_go_slowness_alerts_but_refuses_nothing(handler, fallback):
    rig = skipping(handler, fallback=fallback)
    calls = await traffic(rig, 50, 12)
    assert len(rig.seen) == len(calls) and rig.metric("breaker_open") == 1


@pytest.mark.parametrize(("handler", "is_diverted"), [(sometimes_slow(0.1), False), (hangs, True)])
async def test_an_apology_replaces_the_upstream_only_when_most_calls_would_get_it_anyway(handler, is_diverted):
    rig = skipping(handler, fallback=SORRY)
    calls = await traffic(rig, 50, 12)
    assert rig.metric("breaker_open") == 1 and (len(rig.seen) < len(calls)) is is_diverted


@pytest.mark.parametrize(
    ("handler", "call"),
    [
        (answers(after=40), {"left": 15}),
        (answers(status=400), {}),
        (answers(status=429), {"headers": {"authorization": "over quota"}}),
        (answers(after=20), {"body": (b"a", 140, b"b"), "headers": {"content-type": "audio/wav"}}),
        (answers(after=140), {"leave_after": 100}),
        (answers(status=500), {"body": b'{"not json'}),
        (hangs, {"body": (b"{", 9000, b"}")}),
    ],
)
async def test_what_a_caller_does_never_counts_against_the_upstream(handler, call):
    rig = skipping(handler)
    await traffic(rig, 20, 20, **call)
    assert rig.metric("breaker_trips_total") == 0


@pytest.mark.parametrize(
    ("handler", "body", "trips"),
    [
        (Llm(per_token=50), CHAT, False),
        (Llm(per_token=50), CHAT | {"stream": True, "response_format": {"type": "json_object"}}, False),
        (Llm(ttft=700, length=3), CHAT, True),
        (streams(chunk({"content": "Hi"}), then=hangs), CHAT, True),
    ],
)
async def test_generation_is_judged_by_first_token_and_gaps_not_by_length(handler, body, trips):
    rig = Rig(one_stage("openai", 1000, fallback=["skip"]), handler)
    await poisson(10, 14, lambda _: rig.call(GENERATE, body))
    assert (rig.metric("breaker_trips_total") > 0) is trips


async def test_it_closes_even_if_every_caller_is_in_a_hurry():
    rig = skipping(answers(status=500))
    await traffic(rig, 20, 1)
    rig.upstream.handler = answers(after=10)
    await pause(12_000)
    assert (await traffic(rig, 20, 1, left=50))[-1].outcome == "ok"


@pytest.mark.parametrize(
    ("stage", "call"), [({"tokens": False}, {"body": CHAT}), ({}, {"body": STREAM, "read_ms": 600})]
)
async def test_some_callers_long_texts_and_slow_reading_trip_nothing(stage, call):
    rig = Rig(one_stage("openai", 1000, fallback=["skip"], **stage), Llm())
    short = {"body": CHAT | {"max_tokens": 5}}
    await poisson(10, 20, lambda number: rig.call(GENERATE, **(short if number % 5 else call)))
    assert rig.metric("breaker_trips_total") == 0


async def test_a_probe_is_judged_at_its_first_token_not_at_the_end_of_its_stream():
    rig = Rig(one_stage("openai", 200, until="first_token"), answers(status=500))
    await poisson(10, 1, lambda _: rig.call(GENERATE, STREAM))
    rig.upstream.handler = Llm(per_token=1000, length=30)
    await pause(6000)
    assert {got.status for got in await poisson(1, 10, lambda _: rig.call(GENERATE, STREAM))} == {200}


async def test_slowness_that_turns_into_errors_begins_to_shed():
    rig = Rig(one_stage("http", 150), hangs)
    await traffic(rig, 20, 2)
    rig.upstream.handler = answers(status=503)
    assert (await traffic(rig, 20, 2))[-1].outcome == "shed"


async def test_in_thin_traffic_a_blip_across_two_windows_does_not_trip_it_afterwards():
    rig = skipping(None)
    for number in range(60):
        rig.upstream.handler = hangs if 16 <= number < 24 else answers(after=10)
        await rig.call("/p/s/x")
        await pause(1000)
    assert rig.metric("breaker_trips_total") == 0


async def test_opening_is_announced_with_its_numbers(caplog):
    await traffic(skipping(hangs), 20, 1)
    assert "p/s opened: upstream u is stalled (of the last 10 calls, 0 failed and 10 timed out" in caplog.text


@pytest.mark.parametrize(
    ("kind", "outage", "outage_s"),
    [
        *(("openai", unreachable, s) for s in (0.7, 3, 40)),
        ("openai", answers(status=503), 2),
        ("http", unreachable, 20),
    ],
)
async def test_calls_pass_within_a_second_of_the_only_replicas_return(kind, outage, outage_s):
    rig = Rig(one_stage(kind, 150), answers())
    checks = asyncio.create_task(rig.stacks.upstreams.watch_replicas())
    await pause(100)
    rig.upstream.handler = outage
    await poisson(50, outage_s, lambda _: rig.call("/p/s/v1/embeddings", {}))
    assert rig.metric("breaker_open") == 1
    rig.upstream.handler = answers()
    await pause(1010)
    assert (await rig.call("/p/s/v1/embeddings", {})).status == 200
    checks.cancel()


@pytest.mark.parametrize(("headers", "trips"), [({}, 0), ({"authorization": "Bearer ours"}, 1)])
async def test_a_429_is_the_callers_own_only_if_its_own_key_was_sent(headers, trips):
    rig = Rig(one_stage("http", 150, upstream={"headers": headers}), answers(status=429))
    await traffic(rig, 20, 2, headers={"authorization": "Bearer dummy"})
    assert rig.metric("breaker_trips_total") == trips


@pytest.mark.parametrize(("headers", "trips"), [({}, 0), ({"authorization": "Bearer ours"}, 1)])
@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_429_inside_a_stream_is_the_callers_own_in_the_same_way(body, headers, trips):
    server = streams(chunk({"content": "Hi"}), {"error": {"message": "Out of quota.", "code": 429}})
    rig = Rig(one_stage("openai", 500, upstream={"headers": headers}), server)
    await poisson(20, 2, lambda _: rig.call(GENERATE, body, headers={"authorization": "Bearer dummy"}))
    assert rig.metric("breaker_trips_total") == trips
